kind: comet
