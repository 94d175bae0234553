"""Downloads files, resumes a download that broke off, and keeps only files whose checksum is right."""

import hashlib
import ssl
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import truststore
from filelock import FileLock
from tqdm import tqdm

from data_modules.errors import DataError

TIMEOUT = 60.0  # seconds without an answer from the server


class Download(NamedTuple):
    url: str
    name: str
    checksum: str | None  # MD5 or SHA-256


def google_drive(file_id: str, name: str, md5: str) -> Download:
    return Download(f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t", name, md5)


def fetch(downloads: Iterable[Download], folder: Path, mirror: str | None = None) -> None:
    """Downloads the files that `folder` lacks. With a mirror, each comes from `<mirror>/<name>`."""
    folder.mkdir(parents=True, exist_ok=True)
    for download in downloads:
        target, lock = folder / download.name, folder / f".{download.name}.lock"
        if target.exists():
            if not _has_checksum(target, download.checksum):
                raise DataError(f"{target} is not the official file. Move it away, and run this again.")
            continue
        url = download.url if mirror is None else f"{mirror.rstrip('/')}/{download.name}"
        with FileLock(lock):
            try:
                if not target.exists():  # another process may have fetched it meanwhile
                    _download(download, url, target)
            finally:
                with suppress(OSError):  # Windows cannot remove an open file
                    lock.unlink()


def _download(download: Download, url: str, target: Path) -> None:
    partial = target.with_name(f".{target.name}.partial")
    by_hand = f"fetch {download.url} in a browser and save it as {target}."
    print(f"Downloading {url}", flush=True)
    while True:
        before = _size(partial)
        try:
            _append_the_rest(url, partial)
            break
        except (OSError, HTTPException, ValueError) as error:
            if (size := _size(partial)) <= before:  # an attempt that got further is worth another
                again = f"Run this again to resume after the first {size:,} bytes" if size else "Try again"
                raise DataError(f"{url} could not be downloaded ({error}). {again}, or {by_hand}") from error
    if not _has_checksum(partial, download.checksum):
        partial.unlink()
        raise DataError(
            f"{url} did not return {target.name}: the checksum is wrong. The response may be a web page or an "
            f"incomplete file. Nothing was kept. Try again, or {by_hand}"
        )
    partial.replace(target)


def _append_the_rest(url: str, partial: Path) -> None:
    start = _size(partial)
    headers = {"User-Agent": "mnorm"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        # The system's certificates: python.org's build for macOS comes with none.
        certificates = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        response = urlopen(Request(url, headers=headers), timeout=TIMEOUT, context=certificates)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # there is no rest
            return
        raise
    if start and response.headers.get_content_type() == "text/html":  # it must not replace gigabytes of the file
        response.close()
        raise HTTPException("the server sent a web page")
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # this server always sends the whole file
        start = 0
    length = response.headers["Content-Length"]
    total = None if length is None else start + int(length)
    progress = tqdm(initial=start, total=total, unit="B", unit_scale=True, leave=False, delay=1)
    with response, partial.open("ab" if start else "wb") as file, progress:
        while block := response.read1(2**20):
            progress.update(file.write(block))
    if total is not None and _size(partial) < total:
        raise ConnectionError("the connection was closed before the end")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _has_checksum(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    kind = "md5" if len(checksum) == 32 else "sha256"
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(kind, usedforsecurity=False)).hexdigest() == checksum
