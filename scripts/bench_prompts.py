"""Measures what a list of each clip's rare words does for those words, and to all the others.

    python scripts/bench_prompts.py MODEL TRAIN CORPUS [--words 20] [--limit N] [--as-prompt]

A word is rare unless it is among the commonest that make up 90% of TRAIN's text. A clip's list is its own
rare words, shuffled among rare words of TRAIN.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

from rapidfuzz.distance import Levenshtein

import harken
from harken.data.loading.clips import Clips
from harken.data.reading import ReadOptions
from harken.data.sets import read_test_set
from harken.models.prompts import Lexicon, plain_words


def count_errors(said: list[str], heard: list[str], listed: list[str]) -> Counter[bool]:
    """By whether the word is listed. An error belongs to the reference's word, or to the inserted one."""
    edits = Levenshtein.editops(said, heard)
    return Counter((heard[to] if tag == "insert" else said[at]) in listed for tag, at, to in edits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--words", type=int, default=20)
    parser.add_argument("--limit", type=int, help="use a seeded sample of this many clips")
    parser.add_argument(
        "--as-prompt", action="store_true", help="give the list as a prompt, not as hot words"
    )
    arguments = parser.parse_args()
    lexicon = Lexicon(read_test_set(arguments.train, ReadOptions()).texts())
    corpus, recognizer = read_test_set(arguments.corpus, ReadOptions()), harken.load(arguments.model)
    clips, rate, draws = (
        Clips(corpus, recognizer.input_format),
        recognizer.input_format.sample_rate,
        random.Random(0),
    )
    totals, errors = Counter[bool](), {"Without": Counter[bool](), "With": Counter[bool]()}
    for row in draws.sample(range(len(corpus)), min(arguments.limit or len(corpus), len(corpus))):
        said, own = plain_words(corpus[row].text), lexicon.rare_words(corpus[row].text)
        others = [word for word in draws.sample(lexicon.rare, len(lexicon.rare)) if word not in own]
        listed = [*own, *others][: max(arguments.words, len(own))]
        draws.shuffle(listed)
        totals.update(word in listed for word in said)
        told = {"prompt": ", ".join(listed)} if arguments.as_prompt else {"hotwords": listed}
        for name, options in (("Without", {}), ("With", told)):
            (found,) = recognizer.transcribe(clips.read(row), sample_rate=rate, **options)
            errors[name] += count_errors(said, plain_words(found.text), listed)
    for name, wrong in errors.items():
        print(
            f"{name:<9}{wrong[True]} errors in {totals[True]} listed words, {wrong[False]} in "
            f"{totals[False]} others; WER {100 * wrong.total() / totals.total():.2f}"
        )


if __name__ == "__main__":
    main()
