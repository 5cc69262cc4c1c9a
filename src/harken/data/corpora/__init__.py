"""Corpora known by name."""

from pathlib import Path

from harken.data.corpora.download import Archive, fetch
from harken.errors import HarkenError, suggest
from harken.files import expand_home

AN4 = Archive(
    name="an4",
    url="https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz",
    checksum="a0525579493735d32b60fb6fa5975dd0eaacde087b0a4eeb7f13b7ef33077b12",
    max_bytes=2**30,
)
"""CMU's AN4: 42 minutes of spelled names, numbers and commands."""

# LibriSpeech (Panayotov and others, 2015; CC BY 4.0). The checksums are those that torchaudio lists.
_SHA256 = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
}
# Mini LibriSpeech is published with MD5 alone.
_MD5 = {
    "train-clean-5": "5df7d4e78065366204ca6845bb08f490",
    "dev-clean-2": "6d7ab67ac6a1d2c993d050e16d61080d",
}
_URL = "https://www.openslr.org/resources/{}/{}.tar.gz"
LIBRISPEECH = {
    part: Archive(f"librispeech-{part}", _URL.format(12, part), digest, 2**36)
    for part, digest in _SHA256.items()
} | {
    part: Archive(f"librispeech-{part}", _URL.format(31, part), digest, 2**30, "MD5")
    for part, digest in _MD5.items()
}
_SCORED = "dev-clean", "dev-other", "test-clean", "test-other"
LIBRISPEECH_PARTS = {
    "librispeech5": ("train-clean-5", "test-clean"),
    "librispeech100": ("train-clean-100", *_SCORED),
    "librispeech960": ("train-clean-100", "train-clean-360", "train-other-500", *_SCORED),
    "mini_librispeech": tuple(_MD5),
}


def locate(name: str, root: Path | None = None) -> dict[str, Path]:
    """The corpus's parts, each named for its split. Without a `root` it may be downloaded."""
    root = expand_home(root).absolute() if root else None
    if name not in (known := ("an4", "demo", *LIBRISPEECH_PARTS)):
        raise HarkenError(f"There is no corpus named '{name}'. {suggest(name, known)}")
    if name in LIBRISPEECH_PARTS:
        return _locate_librispeech(LIBRISPEECH_PARTS[name], root)
    return _locate_an4(root) if name == "an4" else _locate_demo(root)


def _locate_demo(root: Path | None) -> dict[str, Path]:
    folder = root or Path(__file__).parent / "demo"
    found = {split: folder / f"{split}.jsonl" for split in ("train", "dev", "test")}
    if missing := [path.name for path in found.values() if not path.is_file()]:
        remedy = "The demo ships with Harken, so leave data.root out." if root else "Install Harken again."
        raise HarkenError(f"{folder} lacks the synthetic demo's {', '.join(missing)}. {remedy}")
    return found


def _locate_an4(root: Path | None) -> dict[str, Path]:
    root = root or fetch(AN4)
    for folder in (root, root / "an4"):
        found = {split: folder / "etc" / f"an4_{split}.transcription" for split in ("train", "test")}
        if all(path.is_file() for path in found.values()):
            return found
    fault = "has no etc/an4_train.transcription and etc/an4_test.transcription"
    raise HarkenError(
        f"data.root={root} {fault if root.exists() else 'does not exist'}. "
        "Name AN4's folder, which holds etc/ and wav/, or leave data.root out to download it."
    )


def _locate_librispeech(parts: tuple[str, ...], root: Path | None) -> dict[str, Path]:
    if root is None:
        return {part: fetch(LIBRISPEECH[part]) / "LibriSpeech" / part for part in parts}
    home = root / "LibriSpeech" if (root / "LibriSpeech").is_dir() else root
    if missing := [part for part in parts if not (home / part).is_dir()]:
        raise HarkenError(
            f"data.root={root} lacks {', '.join(missing)}. Unpack them there, leave data.root out to "
            "download them, or name the parts that you have with data.train, data.dev and data.test."
        )
    return {part: home / part for part in parts}
