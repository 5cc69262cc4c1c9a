"""CMU's AN4: 42 minutes of spelled names, numbers and commands."""

from pathlib import Path

from harken.data.corpora.download import Archive, fetch
from harken.errors import HarkenError

ARCHIVE = Archive(
    name="an4",
    url="https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz",
    checksum="a0525579493735d32b60fb6fa5975dd0eaacde087b0a4eeb7f13b7ef33077b12",
    max_bytes=2**30,
)


def locate_an4(root: Path | None) -> dict[str, Path]:
    root = root or fetch(ARCHIVE)
    for folder in (root, root / "an4"):
        found = {split: folder / "etc" / f"an4_{split}.transcription" for split in ("train", "test")}
        if all(path.is_file() for path in found.values()):
            return found
    fault = "has no etc/an4_train.transcription and etc/an4_test.transcription"
    raise HarkenError(
        f"data.root={root} {fault if root.exists() else 'does not exist'}. "
        "Name AN4's folder, which holds etc/ and wav/, or leave data.root out to download it."
    )
