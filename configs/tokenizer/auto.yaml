# The kind and the size follow the training text.
kind: auto
