"""The targets by name, what an export is tried on, and how closely it must agree."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harken.data import discovery
from harken.data.corpora import locate
from harken.data.loading.clips import InputFormat
from harken.data.utterance import Utterance
from harken.encoders import Encoder
from harken.errors import HarkenError, suggest
from harken.files import replacing
from harken.inference.model_folder import SavedModel
from harken.registry import Table

_TOLERANCE = 1e-2


class Target(NamedTuple):
    write: Callable[..., str]
    """It gets a `SavedModel`, an empty folder and any options, and says what its check found."""
    options: tuple[str, ...] = ()


EXPORTS: Table[Target] = Table("export target")


def export(model: str, out: Path, to: str, **options: Any) -> str:
    """Nothing is left at `out` unless the export agrees with the original."""
    if to not in (targets := EXPORTS.kinds()):
        raise HarkenError(f"There is no export target '{to}'. {suggest(to, targets)}")
    if ignored := options.keys() - targets[to].options:
        raise HarkenError(f"--to {to} has no --{min(ignored).replace('_', '-')}. Leave it out.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise HarkenError(f"{out} exists. Name a new or empty folder.")
    saved = SavedModel.load(model)
    with replacing(out.absolute()) as draft:
        draft.mkdir()
        return targets[to].write(saved, draft, **options)


def trial_clips(encoder: Encoder) -> list[Tensor]:
    """Three of unlike length: the synthetic demo's speech, or noise for a model of precomputed features."""
    if encoder.feature_dim:
        random = torch.Generator().manual_seed(0)
        return [torch.randn(length, encoder.feature_dim, generator=random) for length in (90, 411, 57)]
    rows = [
        row for row in islice(discovery.read(locate("demo")["test"]).rows, 5) if isinstance(row, Utterance)
    ]
    clips = [np.concatenate(list(InputFormat(encoder.sample_rate).blocks(row.source))) for row in rows]
    return [torch.from_numpy(clip) for clip in (clips[0], np.concatenate(clips[1:4]), clips[4])]


def require_agreement(exported: list[Tensor], original: list[Tensor]) -> str:
    """Both hold each clip's log-probabilities."""
    if [row.shape for row in exported] != [row.shape for row in original]:
        raise HarkenError("The export gives other lengths than the original, so nothing was written.")
    difference = float((torch.cat(exported).exp() - torch.cat(original).exp()).abs().max())
    if not difference <= _TOLERANCE:
        raise HarkenError(
            f"The export's probabilities differ from the original's by {difference:.2g}, so nothing was "
            "written. Try the library versions in constraints.txt."
        )
    return f"Its probabilities are within {difference:.1g} of the original's on {len(original)} clips."
