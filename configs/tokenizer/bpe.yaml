kind: bpe
