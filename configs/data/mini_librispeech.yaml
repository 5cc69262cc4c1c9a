# LibriSpeech's train-clean-5 and dev-clean-2, from data.root or else by download.
corpus: mini_librispeech
