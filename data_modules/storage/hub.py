"""Downloads a public data set's parquet files from the Hugging Face Hub.

The Hub's own library lists them. `fetch` downloads them, because that library starts a cut download anew.
"""

import re
from pathlib import Path, PurePosixPath

from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.storage import downloading
from data_modules.storage.parquet import is_parquet

NAME = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.*))?")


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
    from huggingface_hub import HfApi, hf_hub_url  # slow to import

    if (parts := NAME.fullmatch(name)) is None:
        raise DataError(f"{name} is not a data set's name. Write hf://datasets/<owner>/<name>[@<revision>][/<folder>].")
    api, repo, within = HfApi(token=False), parts["repo"], PurePosixPath(parts["folder"] or "")
    try:
        info = api.dataset_info(repo, revision=parts["revision"], files_metadata=True, timeout=downloading.TIMEOUT)
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        raise DataError(
            f"{name} could not be listed ({str(error).strip().splitlines()[0]}). Check the name and the connection. "
            "If it needs a login, get it with `hf download --repo-type dataset`, and set --data.root to its folder."
        ) from error
    files = {PurePosixPath(file.rfilename): file for file in info.siblings or () if is_parquet(file.rfilename)}
    files = {path: file for path, file in files.items() if path.is_relative_to(within) and _stays_inside(path)}
    if not files:
        raise DataError(f"{name} has no parquet files. Add @~parquet to its name for the Hub's conversion of it.")
    for path, file in files.items():
        url = hf_hub_url(repo, str(path), repo_type="dataset", revision=info.sha, endpoint=api.endpoint)
        checksum = file.lfs.sha256 if file.lfs else None
        downloading.fetch([downloading.Download(url, path.name, checksum)], folder / path.parent)


def _stays_inside(path: PurePosixPath) -> bool:
    return not path.is_absolute() and ".." not in path.parts and not re.search(r"[\\:]", str(path))
