"""The rows that a run began with, so that it can resume after some have become unreadable.

Without them the plan, the dev split and every `auto` would shift, and it would be another run.
"""

import json
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from harken.audio.reading import AudioError, read_clip
from harken.data.corpus import UTTERANCE_COLUMNS, Corpus, MappedTable
from harken.data.screening import LeftOut
from harken.data.sets import Audited, Sets, without_scored
from harken.data.spec import DataSpec
from harken.data.utterance import Utterance
from harken.files import replacing

log = logging.getLogger(__name__)


def keep(sets: Sets, folder: Path) -> None:
    with replacing(folder) as draft:
        for split, parts in sets.splits.items():
            for index, corpus in enumerate(parts.values()):
                MappedTable.save(corpus.table(), draft / f"{split}-{index}.arrow")
        (draft / "sets.json").write_text(
            json.dumps({split: list(parts) for split, parts in sets.splits.items()})
        )


def recall(now: Audited, folder: Path, spec: DataSpec) -> Sets | None:
    """The kept sets, if all that sets `now` apart from them is audio that can no longer be read.

    Rows are matched by content, and take today's paths, since the corpus may also have moved.
    """
    if not (kept := _load(folder, now)):
        return None
    scored = [*kept["dev"].values(), *kept["test"].values()]
    digests = [digest for part in scored for digest in part.array("digest")]
    today = (part for parts in now.corpora.values() for part in parts.values())
    scored += [part.select(np.isin(part.array("digest"), digests)) for part in today]  # They may have moved.
    train = without_scored(now.corpora["train"], scored)
    now = Audited(now.corpora | {"train": train}, now.left_out)
    sources = {"train": "train", "dev": "dev" if now.corpora["dev"] else "train", "test": "test"}
    if sum(len(part) for parts in kept.values() for part in parts.values()) <= now.num_rows:
        return None
    pools = {split: _Pool(list(parts.values())) for split, parts in now.corpora.items()}
    found: dict[str, dict[str, Corpus]] = {split: {} for split in kept}
    lost: dict[str, list[Utterance]] = {split: [] for split in kept}
    for split, parts in kept.items():
        for name, part in parts.items():
            found[split][name] = pools[sources[split]].take(part, lost[split])
    faulty = {item.problem.id for items in now.left_out.values() for item in items}
    all_lost = [row for rows in lost.values() for row in rows]
    if (
        any(pool.has_rows for pool in pools.values())
        or len(lost["train"]) > spec.max_lost_share * sum(map(len, kept["train"].values()))
        or any(row.source.storage == "command" and not spec.allow_commands for row in all_lost)
        or not all(row.id in faulty or not _is_readable(row) for row in all_lost)
    ):
        return None
    for split, rows in lost.items():
        if rows:
            fate = "are skipped" if split == "train" else "count as missing in its score"
            log.warning(
                f"{len(rows)} of the rows that the {split} set began with, such as '{rows[0].id}', can no "
                f"longer be read, and {fate}."
            )
    ids, places = {row.id for row in all_lost}, {(Path(row.file).name, row.line) for row in all_lost}

    def never_used(item: LeftOut) -> bool:
        return item.problem.id not in ids and (Path(item.problem.file).name, item.problem.line) not in places

    left_out = {split: list(filter(never_used, now.left_out[split])) for split in ("train", "dev")}
    return Sets(found["train"], found["dev"], found["test"], left_out)


class _Pool:
    """Today's rows of a split, each of which can stand for one kept row."""

    def __init__(self, corpora: list[Corpus]) -> None:
        self._corpora = corpora
        self._positions: dict[tuple[str, int], list[int]] = defaultdict(list)
        contents = [content for corpus in corpora for content in _contents(corpus)]
        for position, content in reversed(list(enumerate(contents))):
            self._positions[content].append(position)

    @property
    def has_rows(self) -> bool:
        return any(self._positions.values())

    def take(self, kept: Corpus, lost: list[Utterance]) -> Corpus:
        """The same rows from the pool. Those that it lacks stay as they were, and are added to `lost`."""
        size, rows = sum(map(len, self._corpora)), []
        for row, content in enumerate(_contents(kept)):
            rows.append(self._positions[content].pop() if self._positions[content] else size + row)
        lost += kept.select([row - size for row in rows if row >= size])
        return Corpus.concat([*self._corpora, kept]).select(rows)


def _load(folder: Path, now: Audited) -> dict[str, dict[str, Corpus]] | None:
    if not (folder / "sets.json").exists():
        return None
    names = json.loads((folder / "sets.json").read_text())
    if "test" not in names and now.left_out["test"]:  # Format 1 kept no test rows.
        return None
    kept = {"train": {}, "dev": {}, "test": {} if "test" in names else now.corpora["test"]}
    for split, parts in kept.items():
        for index, name in enumerate(names.get(split, ())):
            if not (rows := MappedTable.load(folder / f"{split}-{index}.arrow")):
                return None
            parts[name] = Corpus([_with_every_column(rows)], np.arange(len(rows.table)))
    return kept


def _with_every_column(rows: MappedTable) -> MappedTable:
    """A run that an earlier version began has no prompts or other fields."""
    if not (absent := [name for name in UTTERANCE_COLUMNS if name not in rows.table.column_names]):
        return rows
    columns = {name: pa.nulls(len(rows.table), UTTERANCE_COLUMNS[name]) for name in absent}
    columns |= dict(zip(rows.table.column_names, rows.table.columns, strict=True))
    return MappedTable(pa.table({name: columns[name] for name in [*UTTERANCE_COLUMNS, *columns]}))


def _contents(corpus: Corpus) -> list[tuple[str, int]]:
    return list(zip(corpus.texts(), corpus.array("digest").tolist(), strict=True))


def _is_readable(row: Utterance) -> bool:
    try:
        read_clip(row.source)
    except AudioError:
        return False
    return True
