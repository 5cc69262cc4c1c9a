"""A system's output beside the references, and its file, `hypotheses.jsonl`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harken.files import replacing


@dataclass(frozen=True, slots=True)
class Transcript:
    """One utterance's texts, as written and as recognised: neither is normalised."""

    id: str
    reference: str
    hypothesis: str
    speaker: str | None = None


def write_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    # Half of a UTF-16 pair has no UTF-8 form, and `backslashreplace` gives just its JSON escape.
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for transcript in transcripts:
            row = {
                "id": transcript.id,
                "reference": transcript.reference,
                "hypothesis": transcript.hypothesis,
            }
            if transcript.speaker is not None:
                row["speaker"] = transcript.speaker
            stream.write(json.dumps(row, ensure_ascii=False) + "\n")


def read_transcripts(path: Path) -> list[Transcript]:
    with path.open(encoding="utf-8-sig") as stream:
        return [Transcript(**json.loads(line)) for line in stream if line.strip()]
