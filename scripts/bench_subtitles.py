"""Measure how well loose subtitles become training segments, with and without `harken align`.

    python scripts/bench_subtitles.py MODEL DATA [--limit N] [--unsaid 0.05] [--seed 0]

DATA's clips are joined with no gaps into one recording. Each word's true time comes from aligning its own
clip alone. A sentence is what lies between pauses of 0.3 s. The subtitles leave out 15% of the sentences,
and each end of each cue is up to a second off. A segment is exact if the words of which it holds any part
are just those of its text, and it holds all of each.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import soundfile
import srt

import harken
from harken.audio.reading import read_clip
from harken.audio.resampling import resample
from harken.data.audit import audit
from harken.data.reading import ReadOptions
from harken.inference.captions import split_at_gaps
from harken.inference.recognizer import Recognizer
from harken.inference.transcription import Word

RATE, LEFT_OUT, SLACK_SECONDS = 16_000, 0.15, 0.03
UNSAID = "Subtitles by the volunteers of the film club"


def join_clips(model: Recognizer, data: Path, limit: int | None, out: Path) -> list[Word]:
    corpus, clips, words, now = audit(data, ReadOptions(limit=limit)).corpus, [], [], 0.0
    for row, aligned in zip(corpus, harken.align(model, data, limit=limit), strict=True):
        clips.append(resample(*read_clip(row.source), RATE))
        words += [replace(word, start=now + word.start, end=now + word.end) for word in aligned.words or ()]
        now += len(clips[-1]) / RATE
    soundfile.write(out, np.concatenate(clips), RATE)
    return words


def write_subtitles(words: list[Word], unsaid: float, seed: int, out: Path) -> int:
    """Returns the number of words that they hold."""
    random, cues, count = np.random.default_rng(seed), [], 0
    for sentence in (words[part] for part in split_at_gaps(words, 10**9, 10**9, 0.3)):
        if random.random() < LEFT_OUT:
            continue
        count += len(sentence)
        for cue in (sentence[part] for part in split_at_gaps(sentence, 6, 84, 10**9)):
            start = max(0.0, cue[0].start + random.uniform(-1, 1))
            end = max(start + 0.1, cue[-1].end + random.uniform(-1, 1))
            cues.append((start, end, " ".join(word.word for word in cue).capitalize()))
        if random.random() < unsaid:
            cues.append((end, end + 1, UNSAID))
    subtitles = (srt.Subtitle(0, timedelta(seconds=a), timedelta(seconds=b), text) for a, b, text in cues)
    out.write_text(srt.compose(subtitles, reindex=False))
    return count


def judge(data: Path, words: list[Word]) -> dict[str, float]:
    corpus, exact, exact_words = audit(data).corpus, 0, 0
    for row, seconds in zip(corpus, corpus.seconds, strict=True):
        start, end = row.source.offset or 0.0, (row.source.offset or 0.0) + seconds
        touched = [it for it in words if it.end > start + SLACK_SECONDS and it.start < end - SLACK_SECONDS]
        whole = all(it.start > start - SLACK_SECONDS and it.end < end + SLACK_SECONDS for it in touched)
        if whole and [word.word.lower() for word in touched] == row.text.lower().split():
            exact, exact_words = exact + 1, exact_words + len(touched)
    return {"segments": len(corpus), "exact": exact, "words_in_exact": exact_words}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, help="how many clips to join")
    parser.add_argument(
        "--unsaid", type=float, default=0, help="the share of sentences with a false cue after"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    model = harken.load(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        subtitles, segments = Path(scratch, "talk.srt"), Path(scratch, "segments.jsonl")
        words = join_clips(model, arguments.data, arguments.limit, subtitles.with_suffix(".wav"))
        count = write_subtitles(words, arguments.unsaid, arguments.seed, subtitles)
        (aligned,) = harken.align(model, subtitles, segments=segments)
        result = {
            "minutes": round(words[-1].end / 60, 1),
            "words_in_subtitles": count,
            "as_written": judge(subtitles, words),
            "aligned": judge(segments, words),
            "false_cues": subtitles.read_text().count(UNSAID),
            "false_cues_removed": aligned.unheard.count(UNSAID),
            "true_cues_removed": [text for text in aligned.unheard if text != UNSAID],
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
