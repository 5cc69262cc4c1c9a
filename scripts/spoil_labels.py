"""Spoils a share of a corpus's transcripts, or says how many of those a label audit put first.

    python scripts/spoil_labels.py spoil CORPUS OUT.jsonl --share 0.08
    harken check OUT.jsonl --model MODEL --json | python scripts/spoil_labels.py count OUT.jsonl

A third of the spoilt rows get another row's text, a third lose a run of words, and a third gain one from
another row. A run is one to five words, and at most half of the text.
`count` also reads a run's suspects.jsonl.
"""

import argparse
import json
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from harken.data.audit import audit
from harken.data.manifest import ManifestLines

_WAYS = "other_text", "words_missing", "words_added"


def spoilt(text: str, other: str, way: str, draw: random.Random) -> str:
    words, others = text.split(), other.split()
    count = draw.randint(1, max(1, min(5, len(words) // 2)))
    if way == "words_missing":
        start = draw.randint(0, len(words) - count)
        return " ".join(words[:start] + words[start + count :])
    start = draw.randint(0, len(words))
    return other if way == "other_text" else " ".join(words[:start] + others[:count] + words[start:])


def spoil(corpus: Path, out: Path, share: float, seed: int) -> None:
    rows, draw, lines = list(audit(corpus).corpus), random.Random(seed), ManifestLines(out)
    chosen = draw.sample(range(len(rows)), round(share * len(rows)))
    ways = {index: _WAYS[turn % len(_WAYS)] for turn, index in enumerate(chosen)}
    with out.open("w", encoding="utf-8") as stream:
        for index, row in enumerate(rows):
            if way := ways.get(index):
                other = draw.choice([each.text for each in rows if each.text != row.text])
                row = replace(row, text=spoilt(row.text, other, way, draw))
            stream.write(lines.line(row, spoilt=way))


def count(manifest: Path) -> None:
    rows = map(json.loads, manifest.read_text(encoding="utf-8").splitlines())
    ways, given = {row["id"]: row.get("spoilt") for row in rows}, list(map(json.loads, sys.stdin))
    suspects = given[0].get("suspects", given)
    first = [each for each in suspects[: round(len(suspects) / 10)] if ways[each["id"]]]
    found, total = (Counter(ways[each["id"]] for each in part) for part in (first, suspects))
    for way in _WAYS:
        print(f"{way:<15}{found[way]} of {total[way]}")
    named = sum(each["reason"] == ways[each["id"]] for each in first)
    print(
        f"The first tenth holds {len(first)} of {total.total() - total[None]}, {named} with the right reason."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["spoil", "count"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--share", type=float, default=0.08)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.task == "spoil":
        spoil(arguments.paths[0], arguments.paths[1], arguments.share, arguments.seed)
    else:
        count(arguments.paths[0])


if __name__ == "__main__":
    main()
