"""A system's output beside the references: `hypotheses.jsonl`, and the files that other toolkits write."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from harken.data.formats.delimited import DELIMITERS, names_in, read_cells
from harken.data.formats.fields import fold, listed, roles_of
from harken.data.formats.jsonl import Objects, is_json, read_objects
from harken.data.formats.values import label, other_fields, transcript_text
from harken.data.manifest import is_guarded, unguarded
from harken.data.reading import File, Selection
from harken.data.selection import select
from harken.data.utterance import BadRow, Utterance, shown
from harken.errors import HarkenError
from harken.files import replacing
from harken.textfiles import read_lines, read_text

log = logging.getLogger(__name__)

_EXAMPLE = '{"id": "a1", "reference": "good day", "hypothesis": "good bay"}'
_MOST_FAULTS = 5
_FLAGS = "capped", "looping", "incomplete", "invented", "replaced", "missing"
# Where a row has several names for one text, the earliest here wins.
_TEXT_NAMES = {
    "reference": "reference references reference_text ref ref_text ground_truth truth gold target",
    "hypothesis": "hypothesis hypotheses hypothesis_text hyp hyp_text pred_text prediction predictions pred "
    "predicted predicted_text",
}
_TRN_LINE = re.compile(r"(?P<text>.*)\((?P<id>[^\s()]+)(?: -?\d+)?\)\s*")  # Sphinx adds a score.
_KALDI_LINE = re.compile(r"\s*(?P<id>\S+)(?P<text>.*)")
_SIGN_OF_AN_ID = re.compile(r"[\d_]")
_CELLS = re.compile(r"[^\s,;|]*[,;|]\S*(?: |$)|[^\t]*\t[^\t]+\t+\S")


@dataclass(frozen=True, slots=True)
class Transcript:
    """One utterance's texts, as written and as recognised: neither is normalised."""

    id: str
    reference: str
    hypothesis: str
    speaker: str | None = None
    flags: tuple[str, ...] = ()
    """What the search noticed, such as `capped` or `looping`; or `missing`, if there is no hypothesis."""
    language: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The row's other fields."""

    @classmethod
    def of(cls, row: Utterance, hypothesis: str, flags: tuple[str, ...] = ()) -> Self:
        return cls(row.id, row.text, hypothesis, row.speaker, flags, row.language, row.fields)

    @property
    def labels(self) -> dict[str, Any]:
        """What rows are chosen and grouped by."""
        return {**self.fields, "speaker": self.speaker, "language": self.language}


def write_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    # Half of a UTF-16 pair has no UTF-8 form, and `backslashreplace` gives just its JSON escape.
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for transcript in transcripts:
            others = (row := asdict(transcript)).pop("fields")
            row |= {name: value for name, value in others.items() if name not in row}
            row = {name: value for name, value in row.items() if value not in (None, ())}
            stream.write(json.dumps(row, ensure_ascii=False) + "\n")


def read_transcripts(path: Path, references: Path | None = None) -> list[Transcript]:
    """Every row of the file. Leaving a bad one out would change the score, so any fault is an error.

    With `references`, each of the two files holds ids and one text.
    """
    if not references:
        return list(_read(path, "reference", "hypothesis").values())
    said, heard = _read(references, "reference"), _read(path, "hypothesis")
    if unknown := [key for key in heard if key not in said]:
        raise HarkenError(
            f"{references} lacks {len(unknown):,} of the ids in {path}: {listed(unknown[:5])}. "
            "Give the references first, and each utterance the same id in both files."
        )
    if missing := [key for key in said if key not in heard]:
        log.warning(
            f"{path} lacks {len(missing):,} ids, whose words count as deleted: {listed(missing[:5])}."
        )
    absent = Transcript("", "", "", flags=("missing",))
    pairs = ((row, heard.get(key, absent)) for key, row in said.items())
    return [
        replace(
            other,
            id=row.id,
            reference=row.reference,
            speaker=row.speaker or other.speaker,
            language=row.language or other.language,
            fields={**other.fields, **row.fields},
        )
        for row, other in pairs
    ]


def select_transcripts(rows: Iterable[Transcript], selection: Selection, name: str) -> list[Transcript]:
    def labels_of(row: Transcript, wanted: str) -> dict[str, Any]:
        texts = {"text": row.reference, "reference": row.reference, "hypothesis": row.hypothesis}
        return row.labels | texts | {"id": row.id}

    return list(select(rows, selection, labels_of, name))


def _read(path: Path, *texts: str) -> dict[str, Transcript]:
    """By id. `texts` are those that each row must have."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise HarkenError(f"{path} is a pipe or a device, and is read more than once. Save it to a file.")
    if read_text(path, 4096).count("\0") > 3:
        raise HarkenError(f"{path} is not a text file. Give JSON Lines, or save a workbook as CSV.")
    is_objects = is_json(path) or (len(texts) > 1 and read_text(path, 1) == "{")
    rows = read_objects(path) if is_objects else _table(path, texts) or _keyed_lines(path, texts)
    transcripts: dict[str, Transcript] = {}
    lines_by_id: dict[str, int] = {}
    faults = []
    for position, (line, row) in enumerate(rows, 1):
        try:
            transcript = _parse(row, texts, fallback_id=f"row {position}")
            if transcript.id in lines_by_id:
                raise BadRow(
                    "duplicate_id",
                    f"The id {shown(transcript.id)} is also on line {lines_by_id[transcript.id]}. "
                    "Give each utterance one row and its own id.",
                )
        except BadRow as fault:
            faults.append(f"{path}:{line}: {fault}")
            if len(faults) > _MOST_FAULTS:
                faults[-1] = "Later lines have more faults."
                break
        else:
            transcripts[transcript.id], lines_by_id[transcript.id] = transcript, line
    if faults:
        raise HarkenError("\n".join(faults))
    if not transcripts:
        raise HarkenError(f"{path} has no rows. Write a line for each utterance, such as {_EXAMPLE}.")
    return transcripts


def _parse(row: dict[str, Any] | BadRow, texts: tuple[str, ...], fallback_id: str) -> Transcript:
    if isinstance(row, BadRow):
        raise row
    roles = _roles_of(tuple(row), texts)
    for text in texts:
        if text not in roles:
            raise BadRow(
                "missing_field",
                f"The row has no '{text}', only {shown(list(row))}. Add it; an empty text is \"\".",
            )
    values = {role: row[name] for role, name in roles.items()}
    # Rows that are joined to another file's cannot go by their places.
    if not (id := label(values.get("id"), "id")) and len(texts) == 1:
        raise BadRow("missing_field", "The row has no 'id', by which the two files are joined. Add it.")
    reference, hypothesis = (
        transcript_text(values[text], roles[text]) if text in texts else "" for text in _TEXT_NAMES
    )
    flags, language = (
        row.get("flags"),
        values.get("language"),
    )  # Another system may mean other things by them.
    used = {"", "flags", *(roles.get(role) for role in ("id", "speaker", "language", *texts))}
    return Transcript(
        id or fallback_id,
        reference,
        hypothesis,
        speaker=label(values.get("speaker"), "speaker"),
        flags=tuple(flag for flag in _FLAGS if isinstance(flags, list) and flag in flags),
        language=(language or None) if isinstance(language, str) else None,
        fields=other_fields({name: value for name, value in row.items() if name not in used}),
    )


@lru_cache(maxsize=256)
def _roles_of(names: tuple[str, ...], texts: tuple[str, ...]) -> dict[str, str]:
    """A corpus's name for a transcript, such as NeMo's `text`, may stand for the first of `texts`."""
    spelling = {fold(name): name for name in reversed(names)}
    roles = roles_of(names) | {
        role: spelling[fold(name)]
        for role, known in _TEXT_NAMES.items()
        for name in reversed(known.split())
        if fold(name) in spelling
    }
    if len(texts) == 1 and "audio" in roles:  # As in a corpus, a row with no id goes by its path.
        roles.setdefault("id", roles["audio"])
    return {texts[0]: roles["text"]} | roles if "text" in roles else roles


def _table(path: Path, texts: tuple[str, ...]) -> Objects | None:
    for number, line in File(path).top:
        for delimiter in DELIMITERS:
            names = names_in(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if {*texts, *(["id"] if len(texts) == 1 else [])} <= (roles := _roles_of(names, texts)).keys():
                folded = list(map(fold, names))
                if repeated := [name for name in roles.values() if folded.count(fold(name)) > 1]:
                    raise HarkenError(f"{path} has two columns named '{repeated[0]}'. Remove or rename one.")
                return _cells(path, names, delimiter, number, padded=f"{delimiter} " in line)
    return None


def _cells(path: Path, names: tuple[str, ...], delimiter: str, start: int, padded: bool) -> Objects:
    width = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in read_cells(path, delimiter, start, padded=padded):
        if names_in(cells) == names or not "".join(cells).strip():
            continue
        if delimiter == "\t" and len(cells) == width - 1:  # Editors trim the tab of an empty last cell.
            cells = [*cells, ""]
        if len(cells) < width or any(names_in(cells[width:])):
            counts = f"The header has {width} cells and this row has {len(cells)}"
            yield number, BadRow("bad_row", f"{counts}. Put a cell that holds the separator in quotes.")
        else:
            yield (
                number,
                dict(zip(names, map(unguarded, cells) if is_guarded(names) else cells, strict=False)),
            )


def _keyed_lines(path: Path, texts: tuple[str, ...]) -> Objects:
    """Kaldi's `ID TEXT`, or NIST's `TEXT (ID)`."""
    lines = [(number, line) for number, line in read_lines(path) if not line.startswith(";;")]  # A comment.
    if lines and len(texts) > 1:
        raise HarkenError(
            f"{path} is neither JSON nor a CSV table with the columns 'reference' and 'hypothesis': it "
            f"starts with {shown(lines[0][1])}. For Kaldi or trn text, also give the file of references."
        )
    is_trn = 2 * sum(bool(_TRN_LINE.fullmatch(line)) for _, line in lines) > len(lines)
    if lines and not is_trn and _is_table([line for _, line in lines]):
        raise HarkenError(
            f"{path} is a table with no header that names an id and a text: it starts with "
            f"{shown(lines[0][1])}. Name two of its columns 'id' and 'text', on its first line."
        )
    matches = [(_TRN_LINE if is_trn else _KALDI_LINE).fullmatch(line) for _, line in lines]
    if lines and not is_trn and not any(match and _SIGN_OF_AN_ID.search(match["id"]) for match in matches):
        log.warning(f"{path}: the first word of each line is taken for its id, and is not scored.")
    for (number, _), match in zip(lines, matches, strict=True):
        if match:
            yield number, {"id": match["id"], texts[0]: match["text"].strip()}
        else:
            yield (
                number,
                BadRow("bad_row", "The line does not end with an id in brackets, as most do. Add it."),
            )


def _is_table(lines: list[str]) -> bool:
    """Taken for Kaldi's lines, its header or other cells would be scored, or its first words would not."""
    first, *others = lines[0].split("\t")
    is_header = not _SIGN_OF_AN_ID.search(first) and bool(_roles_of(tuple(others), tuple(_TEXT_NAMES)))
    return is_header or all(_CELLS.match(line) for line in lines)
