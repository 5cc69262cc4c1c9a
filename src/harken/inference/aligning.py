"""Word times for known transcripts, and training segments cut from them."""

import bisect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch

from harken.console import progress_bar
from harken.data.manifest import ManifestLines
from harken.data.reading import Reading
from harken.data.utterance import Problem, Utterance, examples, shown
from harken.decoding.alignment import align_with_fillers
from harken.errors import HarkenError, StoreError
from harken.files import replacing, require_safe_output
from harken.inference import letters
from harken.inference.captions import SENTENCE_END
from harken.inference.long_audio import LongAudio
from harken.inference.recognizer import Recognizer
from harken.inference.retiming import Cues, Placed, by_recording
from harken.inference.segments import Interval, cut
from harken.inference.transcription import Word, spans_by_character, timed_word
from harken.nn.losses import frames_needed
from harken.text.normalizers import fold_case_and_punctuation
from harken.text.writing import is_unspaced, join_texts, separate_units

log = logging.getLogger(__name__)

_MOST_UNPLACED_SECONDS = 3.0
_LEAST_SEGMENT_SECONDS = 2.0
_LEAST_SKIPPED_SECONDS = 0.1
_TELLING_SECONDS = 0.5
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_UNSPOKEN = regex.compile(r"[\s\p{P}]+")


@dataclass(frozen=True)
class Alignment:
    """A row's words, or why they could not be placed."""

    id: str | None
    words: list[Word] | None
    error: str | None = None
    skipped: list[Interval] = field(default_factory=list)
    """The start and end of each stretch of speech that the transcript lacks."""
    unheard: list[str] = field(default_factory=list)
    """The cues of timed text that are not said, such as a translator's credit."""


class Aligner:
    """Words keep their spelling. One that the model cannot write gets the gap between its neighbours."""

    def __init__(self, recognizer: Recognizer, batch_seconds: float) -> None:
        self._tokenizer, self._input_format = recognizer.tokenizer, recognizer.input_format
        self._audio = LongAudio(recognizer.model, recognizer.tokenizer, batch_seconds)
        self._frame_seconds, self._model_files = recognizer.model.encoder.frame_seconds, recognizer.files
        self._alphabet = {piece for piece in self._tokenizer.pieces if len(piece) == 1}
        self._unspoken = [at for at, piece in enumerate(self._tokenizer.pieces) if _UNSPOKEN.fullmatch(piece)]

    def align_rows(
        self,
        reading: Reading,
        out: Path | None,
        max_seconds: float,
        on_row: Callable[[Alignment], None] | None,
    ) -> list[Alignment]:
        """`out` is a manifest to write, of segments up to `max_seconds` long."""
        if max_seconds < _LEAST_SEGMENT_SECONDS:
            raise HarkenError(f"--max-seconds must be at least {_LEAST_SEGMENT_SECONDS:g}, to hold a word.")
        with progress_bar("Reading the rows", None):
            rows = list(reading.rows)
        clips = by_recording(rows)
        if out:
            require_safe_output(out, [*reading.depends_on, *(row.file for row in rows), *self._model_files])
        results, segments = [], list[tuple[Utterance, float]]()
        # Lines on the same terminal would tear the bar, and show the progress themselves.
        with progress_bar("Aligning", len(clips), show=bool(out) or not on_row) as advance:
            for row in clips:
                try:
                    if isinstance(row, Problem):
                        raise HarkenError(row.message)
                    result, parts = self._align_row(row, max_seconds)
                    results.append(result)
                    segments += parts if out else ()
                except StoreError:
                    raise
                except HarkenError as error:
                    results.append(Alignment(row.id, None, f"{row.file}:{row.line}: {error}"))
                advance(1)
                if on_row:
                    on_row(results[-1])
        missed = sum(end - start for result in results for start, end in result.skipped)
        if missed and not (reading.options.where or reading.options.limit):  # Other rows may have it.
            log.warning(f"Skipped {missed:.1f} s of speech that the transcripts lack. --json says where.")
        if unheard := [f"{result.id}: {shown(text)}" for result in results for text in result.unheard]:
            log.warning(
                f"Cues whose words the model does not hear are left out: {len(unheard):,}, such as "
                f"{examples(unheard)}. --json lists them."
            )
        if out and segments:
            manifest = ManifestLines(out)
            with replacing(out) as draft, draft.open("w", encoding="utf-8") as stream:
                stream.writelines(manifest.line(segment, confidence=mean) for segment, mean in segments)
        return results

    def _align_row(
        self, row: Utterance | Cues, max_seconds: float
    ) -> tuple[Alignment, Iterator[tuple[Utterance, float]]]:
        if isinstance(row, Utterance):
            words, skipped, seconds = self.align(self._input_format.blocks(row.source), row.text)
            return Alignment(row.id, words, skipped=skipped), cut(row, words, skipped, seconds, max_seconds)
        place = partial(self._place_within, self._hear(row.blocks(self._input_format)))
        (words, skipped, seconds), unheard = row.align(place)
        result = Alignment(row.id, words, skipped=skipped, unheard=unheard)
        return result, row.segments(words, skipped, seconds, max_seconds)

    def align(self, blocks: Iterable[np.ndarray], text: str) -> tuple[list[Word], list[Interval], float]:
        """The words, any speech that is not among them, and the seconds that the model heard."""
        return self._place(self._hear(blocks), separate_units(text).split())

    def _place_within(self, heard: Any, words: list[str], within: Interval) -> Placed:
        first, stop = (round(time / self._frame_seconds) for time in within)
        timed, skipped, seconds = self._place(heard, words, slice(first, stop))
        start = first * self._frame_seconds
        timed = [replace(word, start=start + word.start, end=start + word.end) for word in timed]
        return timed, [(start + a, start + b) for a, b in skipped], start + seconds

    def _place(self, heard: Any, words: list[str], frames: slice = slice(None)) -> Placed:
        spellings = [self._spell(word) for word in words]
        if words and not any(spellings):
            raise HarkenError("The model can write none of this text. Use one trained on its script.")
        pieces, tokens, log_probs = self._classes(heard, spellings)
        log_probs = log_probs[frames]
        if frames_needed(tokens) > len(log_probs):
            raise HarkenError(
                f"The text needs {frames_needed(tokens)} frames, but the audio gives {len(log_probs)}. "
                "Check that the two belong together."
            )
        joints = enumerate(pairwise([" ", *pieces, " "]))
        between_words = {index for index, (a, b) in joints if " " in a[-1] + b[0] or is_unspaced(b[0])}
        # A space or a mark that the text lacks is no other speech, so the blank stands for it and wins a tie.
        log_probs[:, -1] = np.nextafter(log_probs[:, [*self._unspoken, -1]].max(1), np.float32(1))
        by_token, fillers = align_with_fillers(log_probs, tokens, between_words)
        spans = spans_by_character(pieces, by_token)
        seconds = len(log_probs) * self._frame_seconds
        other = [(self._frame_seconds * start, self._frame_seconds * stop) for start, stop in fillers]
        timed: list[Word] = []
        unplaced: list[int] = []  # Words since the last placed one, that are spoken but cannot be spelled.
        for word, spelling in zip(words, spellings, strict=True):
            if written := spelling.replace(" ", ""):
                placed = timed_word(written, spans, self._frame_seconds, 0.0, seconds)
                _share_gap(timed, unplaced, placed.start, other)
                timed.append(replace(placed, word=word, confidence=max(1e-4, placed.confidence)))
            else:
                unplaced += [len(timed)] if any(map(str.isalnum, word)) else []
                start = timed[-1].end if timed else 0.0
                timed.append(Word(word, start, start, confidence=0.0))
        _share_gap(timed, unplaced, seconds, None)
        for at in reversed(range(len(timed) - 1)):
            if _OPENING.fullmatch(timed[at].word) and not timed[at].confidence:
                timed[at] = replace(timed[at], start=timed[at + 1].start, end=timed[at + 1].start)
        return timed, list(_between_words(other, timed, seconds)), seconds

    def _hear(self, blocks: Iterable[np.ndarray]) -> Any:
        return torch.cat(list(self._audio.log_probs(blocks))).numpy()

    def _classes(self, heard: Any, spellings: list[str]) -> tuple[list[str], list[int], np.ndarray]:
        """The text as pieces and as classes, and the frames' log-probabilities of the classes."""
        tokens = self._tokenizer.encode(join_texts(spellings))
        return [self._tokenizer.pieces[token] for token in tokens], tokens, heard

    def _spell(self, word: str) -> str:
        """The nearest that the vocabulary comes, perhaps in another case and without punctuation."""
        plain = fold_case_and_punctuation(word)
        forms = word, word.lower(), word.upper(), plain, plain.upper()
        whole = next((form for form in forms if self._alphabet.issuperset(form)), None)
        parts = ("".join(character for character in form if character in self._alphabet) for form in forms)
        return (max(parts, key=len) if whole is None else whole).strip()


class LetterAligner(Aligner):
    """For a model with word times and no CTC head. It transcribes, and aligns the text to those letters."""

    def __init__(self, recognizer: Recognizer, batch_seconds: float) -> None:
        super().__init__(recognizer, batch_seconds)
        self._recognizer = recognizer.with_options(timestamps=True)
        self._frame_seconds = letters.FRAME_SECONDS
        self._alphabet = set(letters.letters_of(" ".join(self._tokenizer.pieces)))
        self._unspoken = []  # Its classes are letters, and not the model's pieces.

    def _hear(self, blocks: Iterable[np.ndarray]) -> Any:
        (heard,) = self._recognizer.stream([blocks], self._audio.batch_seconds)
        return heard

    def _classes(self, heard: Any, spellings: list[str]) -> tuple[list[str], list[int], np.ndarray]:
        pieces = [piece for word in spellings if word for piece in (" " + word[0], *word[1:])]
        alphabet = sorted(set("".join(spellings)))
        tokens = [bisect.bisect_left(alphabet, piece[-1]) for piece in pieces]
        return pieces, tokens, letters.letter_log_probs(heard.words, alphabet, heard.segments[-1].end)

    def _spell(self, word: str) -> str:
        return "".join(letter for letter in letters.letters_of(word) if letter in self._alphabet)


def aligner_for(recognizer: Recognizer, batch_seconds: float) -> Aligner:
    model = recognizer.model
    by_letters = model.has_word_times and "ctc" not in model.heads
    return (LetterAligner if by_letters else Aligner)(recognizer, batch_seconds)


def _share_gap(timed: list[Word], unplaced: list[int], until: float, other: list[Interval] | None) -> None:
    """Spread the `unplaced` words over the time before `until`, beside the placed word that they belong with.

    `other` is the speech that no placed word accounts for, or None if no word is placed at `until`.
    """
    if not unplaced:
        return
    start, first = timed[unplaced[0]].start, unplaced[0]
    each = min(max(0.0, until - start) / len(unplaced), _MOST_UNPLACED_SECONDS)
    if other is not None and _leads_on(timed[:first], (start, until), other):
        start = until - each * len(unplaced)
    for index in range(first, len(timed)):
        end = start + each if index in unplaced else start
        timed[index], start = replace(timed[index], start=round(start, 3), end=round(end, 3)), end
    unplaced.clear()


def _leads_on(before: Sequence[Word], gap: Interval, other: Sequence[Interval]) -> bool:
    """Whether what is said in the gap belongs with the word after it: by its sound, or else by the text."""
    if not any(word.confidence for word in before):
        return True
    heard = [(start, end) for start, end in other if gap[0] < (start + end) / 2 < gap[1]]
    if heard and abs(nearer := (heard[0][0] - gap[0]) - (gap[1] - heard[-1][1])) > _TELLING_SECONDS:
        return nearer > 0
    return bool(SENTENCE_END.search(before[-1].word) or _OPENING.fullmatch(before[-1].word))


def _between_words(other: Iterable[Interval], words: Sequence[Word], seconds: float) -> Iterator[Interval]:
    """What is left of `other` speech, once the words that the model cannot write have had their share."""
    starts, ends = [*(word.start for word in words), seconds], [0.0, *(word.end for word in words)]
    for start, end in other:
        for after in range(bisect.bisect(starts, start), bisect.bisect(ends, end)):
            first, last = round(max(start, ends[after]), 3), round(min(end, starts[after]), 3)
            if last - first >= _LEAST_SKIPPED_SECONDS:
                yield first, last
