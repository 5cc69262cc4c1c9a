"""Writes a manifest for Asterisk's telephone prompts: one speaker, at 8 kHz, in one of several languages.

    apt-get install asterisk-core-sounds-fr asterisk-core-sounds-fr-wav
    python scripts/asterisk_manifest.py /usr/share/doc/asterisk-core-sounds-fr/core-sounds-fr.txt.gz \\
        /usr/share/asterisk/sounds/fr_CA_f_June OUT

It writes OUT/train.jsonl and OUT/test.jsonl. A tenth of the texts, by their hash, go to the test set.
"""

import argparse
import gzip
import json
import re
import zlib
from pathlib import Path

from harken.text.normalizers import Normalizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("transcripts", "sounds", "out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    splits: dict[str, list[str]] = {"train": [], "test": []}
    prompts = dict(
        re.findall(r"^([\w/-]+): *(.*)$", gzip.decompress(arguments.transcripts.read_bytes()).decode(), re.M)
    )
    for name, text in prompts.items():
        audio, plain = arguments.sounds.absolute() / f"{name}.wav", Normalizer()(text)
        # Brackets describe tones, and digits are not written as they are spoken.
        if audio.exists() and plain and not re.search(r"[\d\[(<*#]", text):
            row = json.dumps({"id": name, "audio_filepath": str(audio), "text": text}, ensure_ascii=False)
            splits["train" if zlib.crc32(plain.encode()) % 10 else "test"].append(row + "\n")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        (arguments.out / f"{split}.jsonl").write_text("".join(rows), encoding="utf-8")
        print(f"{split}: {len(rows)} of {len(prompts)} prompts")


if __name__ == "__main__":
    main()
