"""Tells a URL from a path, in each form that it takes on its way through Harken."""

import re
from pathlib import Path

from harken.errors import HarkenError
from harken.files import cache_folder

PROTOCOLS = (
    *("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss"),
    *("hdfs", "sftp", "ftp", "hf", "http", "https", "memory"),
)
"""Stores of files. Some of fsspec's other protocols open local files or run code at a row's request."""
_MIRRORS = "remote/listings"
URL_START = r"^[A-Za-z][A-Za-z0-9+]+://"
_FROM_PATHLIB = re.compile(r"([a-z][a-z0-9+]+):/(?!/)(.*)", re.DOTALL)  # It drops one slash.
_PASSWORD = re.compile(
    r"(?<=:/)(/?)[^/\s:@]*:(?!\d+/)[^\s@]*@(?:[^/\s]*@)?|(?<=http:/)(/?)[^/\s]*@|(?<=https:/)(/?)[^/\s]*@"
)
"""A secret key may hold a slash. Digits before one are a port."""
_SIGNATURE = re.compile(
    r"\?(?:\S*&)?(?:code|[\w-]*(?:sig|token|key|credential|password|secret|jwt|auth(?!or=))[\w-]*)=\S*", re.I
)


def is_url(location: str) -> bool:
    return "://" in location and re.match(URL_START, location) is not None


def location_of(path: Path | str) -> str:
    """The URL that `path` stands for, or else `path`."""
    text = unmirrored(str(path))
    return f"{match[1]}://{match[2]}" if ":" in text and (match := _FROM_PATHLIB.match(text)) else text


def url_of(path: Path | str) -> str | None:
    return location if is_url(location := location_of(path)) else None


def mirrors_folder() -> Path:
    """Below it, `DIGEST/PROTOCOL/REST` stands for `PROTOCOL://REST`."""
    return cache_folder().absolute() / _MIRRORS


def unmirrored(text: str) -> str:
    """With the URL in place of each path that stands for one."""
    if _MIRRORS not in text:
        return text
    return re.sub(re.escape(str(mirrors_folder())) + r"/[0-9a-f]+/(\w+)/", r"\1://", text)


def redacted(text: str) -> str:
    """Without the passwords and signatures of any URLs in it."""
    if ":/" not in text:
        return text
    return _SIGNATURE.sub("?...", _PASSWORD.sub(lambda match: f"{''.join(match.groups(''))}...@", text))


def require_usable(url: str) -> None:
    """A URL is written into logs, manifests and run folders, so one that holds a secret is refused."""
    if (safe := redacted(url)) != url:
        raise HarkenError(
            f"{safe} holds a credential, which would end up in logs and run folders. Leave it out, and give "
            "it as the store's own tools take it, such as in AWS_ACCESS_KEY_ID, HF_TOKEN or ~/.netrc."
        )
    if url.partition("://")[0] not in PROTOCOLS or "::" in url:
        raise HarkenError(
            f"{url} has a protocol that is not read. Use one of {', '.join(PROTOCOLS)}, or download it and "
            "point to the copy with --remap OLD=NEW (in training, data.remap)."
        )
