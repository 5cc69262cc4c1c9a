"""`python train.py recipe=ctc_conformer` is `harken train recipe=ctc_conformer`, for use in a checkout."""

import sys

from harken.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
