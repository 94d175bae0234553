"""Downloads files, and keeps only those whose checksum is right."""

import tempfile
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from torchvision.datasets.utils import check_integrity, download_url

from data_modules.errors import DataError


class Download(NamedTuple):
    url: str
    name: str
    md5: str


def google_drive(file_id: str, name: str, md5: str) -> Download:
    return Download(f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t", name, md5)


def fetch(downloads: Iterable[Download], folder: Path, mirror: str | None = None) -> None:
    """Downloads the files that `folder` lacks. With a mirror, each comes from `<mirror>/<name>`."""
    folder.mkdir(parents=True, exist_ok=True)
    for official, name, md5 in downloads:
        if (folder / name).exists():
            if not check_integrity(folder / name, md5):
                raise DataError(f"{folder / name} is not the official file. Move it away, and run this again.")
            continue
        url = official if mirror is None else f"{mirror.rstrip('/')}/{name}"
        fix = f"Nothing was kept. Try again, or fetch {official} in a browser and save it as {folder / name}."
        print(f"Downloading {url}", flush=True)
        with tempfile.TemporaryDirectory(prefix=".download", dir=folder) as partial:
            try:
                download_url(url, partial, name, md5)
            except RuntimeError as error:
                raise DataError(
                    f"{url} did not return {name}: the checksum is wrong. The response may be a web page or an "
                    f"incomplete file. {fix}"
                ) from error
            except (OSError, HTTPException, ValueError) as error:
                raise DataError(f"{url} could not be downloaded ({error}). {fix}") from error
            Path(partial, name).replace(folder / name)
