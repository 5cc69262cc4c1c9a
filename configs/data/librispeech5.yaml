# LibriSpeech's train-clean-5 and test-clean, from data.root or else by download.
corpus: librispeech5
