"""Downloads a data set from the Hugging Face Hub: its parquet files, or else its images, archives and tables."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.storage.downloading import TIMEOUT
from data_modules.storage.parquet import check_whole, is_parquet

NAME = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)


def is_hub_name(root: object) -> bool:
    return isinstance(root, str) and root.startswith("hf://")


def cached_copy(name: str, cache_dir: Path) -> Path:
    """The folder of a data set's files. Once it is complete, the Hub is not asked again."""
    folder = cache_dir / "hub" / digest([name.rstrip("/")])[:24]
    if not (complete := folder / ".complete").exists():
        download_from_hub(name, folder)
        complete.touch()
    return folder


def download_from_hub(name: str, folder: Path) -> None:
    from huggingface_hub import HfApi  # slow to import

    if (parts := NAME.fullmatch(name)) is None:
        raise DataError(f"{name} is not a data set's name. Write hf://datasets/<owner>/<name>[@<revision>][/<folder>].")
    revision = parts["revision"] and re.sub("^~", "refs/convert/", unquote(parts["revision"]))
    api, within = HfApi(), PurePosixPath(parts["path"] or "")
    with _asking_for(name):
        info = api.dataset_info(parts["repo"], revision=revision, timeout=TIMEOUT)
    files = [file.rfilename for file in info.siblings or () if PurePosixPath(file.rfilename).is_relative_to(within)]
    if not files:
        raise DataError(f"{name} has no files. Check the folder and the revision in its name.")
    tables = [file for file in files if is_parquet(file)]
    check_whole(tables, name)
    patterns = [*map(glob.escape, tables)] or [glob.escape(str(within)), str(within / "*")]
    with _asking_for(name):
        api.snapshot_download(
            parts["repo"], repo_type="dataset", revision=info.sha, local_dir=folder, allow_patterns=patterns
        )


@contextmanager
def _asking_for(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(
            f"{name} could not be downloaded ({reason}). Check the name and the connection, and run this again. "
            "If it needs a login, run `hf auth login`."
        ) from error
