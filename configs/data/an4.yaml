# CMU AN4, from data.root or else by download.
corpus: an4
