# LibriSpeech's 100 hours, with its dev and test sets, from data.root or else by download.
corpus: librispeech100
