# Synthetic commands and numbers, shipped with Harken.
corpus: demo
