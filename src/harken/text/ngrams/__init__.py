"""Word n-gram language models in the ARPA format."""
