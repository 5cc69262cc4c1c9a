"""Train end-to-end speech recognisers on your own speech."""
