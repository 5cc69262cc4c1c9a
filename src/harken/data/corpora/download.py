"""Fetches a corpus's archive into the cache, once, however many processes ask for it."""

import hashlib
import http.client
import logging
import shutil
import ssl
import tarfile
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from filelock import FileLock

from harken.console import progress_bar
from harken.errors import HarkenError
from harken.files import cache_folder, replacing

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_TIMEOUT_SECONDS = 30
_MAX_MEMBERS = 1_000_000
_KIB = 1024


@dataclass(frozen=True)
class Archive:
    name: str
    url: str
    checksum: str
    max_bytes: int
    """The limit on its size, packed and unpacked."""
    algorithm: Literal["SHA-256", "MD5"] = "SHA-256"

    def refusal(self, cause: str) -> HarkenError:
        return HarkenError(
            f"Cannot get {self.name} from {self.url}: {cause}. "
            "If you have a copy, unpack it and add data.root=FOLDER."
        )


def fetch(archive: Archive) -> Path:
    """The folder of the unpacked archive. It comes to exist only when it is verified and whole."""
    folder = cache_folder() / "corpora" / f"{archive.name}-{archive.checksum[:8]}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            packed = folder.with_suffix(".part")
            logger.info("Downloading %s from %s to %s.", archive.name, archive.url, folder)
            _download(archive, packed)
            _verify(archive, packed)
            with replacing(folder) as draft:
                _unpack(archive, packed, draft)
            packed.unlink()
    return folder


def _download(archive: Archive, packed: Path) -> None:
    cause = ""
    for _ in range(_ATTEMPTS):
        try:
            return _transfer_rest(archive, packed)
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None  # An earlier run already got every byte.
            cause = f"the server answered {error.code} {error.reason}"
        except urllib.error.URLError as error:
            cause = f"the server cannot be reached ({error.reason})"
        except (http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError) as error:
            cause = f"the transfer broke off ({error}); the same command goes on from there"
    raise archive.refusal(cause)


def _transfer_rest(archive: Archive, packed: Path) -> None:
    done = packed.stat().st_size if packed.exists() else 0
    request = urllib.request.Request(archive.url, headers={"Range": f"bytes={done}-"} if done else {})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            done = 0
        total = None if response.length is None else done + response.length
        with (
            packed.open("ab" if done else "wb") as file,
            progress_bar(f"{archive.name} (KiB)", total and total // _KIB) as advance,
        ):
            advance(done // _KIB)
            while done <= archive.max_bytes and (chunk := response.read(64 * _KIB)):
                done += file.write(chunk)
                advance(len(chunk) // _KIB)
    if done > archive.max_bytes:
        packed.unlink()
        raise archive.refusal(f"it is larger than the limit of {archive.max_bytes:,} bytes")
    if total is not None and done < total:
        raise ConnectionError(f"after {done:,} of {total:,} bytes")


def _verify(archive: Archive, packed: Path) -> None:
    with packed.open("rb") as file:
        digest = hashlib.file_digest(file, archive.algorithm.replace("-", "").lower()).hexdigest()
    if digest != archive.checksum:
        packed.unlink()
        raise archive.refusal(
            f"its {archive.algorithm} is {digest} and must be {archive.checksum}, so it was deleted"
        )


def _unpack(archive: Archive, packed: Path, folder: Path) -> None:
    """Only plain files are made, never links, so no later member can be led outside `folder`."""
    folder.mkdir()
    size = 0
    try:
        with tarfile.open(packed) as tar:
            for count, member in enumerate(tar, 1):
                name = PurePosixPath(member.name)
                outside = name.is_absolute() or ".." in name.parts or "\\" in member.name
                if outside or not (member.isfile() or member.isdir()):
                    raise archive.refusal(f"its member {member.name!r} is not a plain file inside its folder")
                size += member.size
                if size > archive.max_bytes or count > _MAX_MEMBERS:
                    limit = f"{archive.max_bytes:,} bytes or {_MAX_MEMBERS:,} files"
                    raise archive.refusal(f"it unpacks to more than the limit of {limit}")
                if content := tar.extractfile(member):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError) as error:
        raise archive.refusal(f"it is not a whole tar archive ({error})") from None
