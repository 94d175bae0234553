"""Files on disk: their names, the junk among them, their text, and hashes of their content."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import chardet
import platformdirs
from tqdm import tqdm

from data_modules.errors import DataError, truncated_list
from data_modules.seeding import digest

SURE_OF_ENCODING = 0.5  # chardet gives Unicode 0.8 or more, and guesses a code page from a few words at under 0.1
SEARCH_DEPTH = 4  # how many folders above its data a root may be
SYSTEM_FILES = re.compile(r"\..*|__macosx|thumbs\.db|desktop\.ini", re.IGNORECASE | re.DOTALL)
JUNK = re.compile(  # and what a NAS, a recycle bin, Office, Python or a training run leaves among the images
    rf"{SYSTEM_FILES.pattern}|@eadir|@recently-snapshot|#snapshot|[#@$]recycle(\.bin)?|system volume information"
    r"|lost\+found|ehthumbs\.db|icon\r|~\$.*|__pycache__|lightning_logs",
    SYSTEM_FILES.flags,
)


def absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def cache_folder(given: str | Path | None = None) -> Path:
    return absolute(given or os.environ.get("MNORM_CACHE_DIR") or platformdirs.user_cache_dir("mnorm"))


def normalize_name(name: str) -> str:
    """A name without case, spaces, hyphens and underscores: `Real World` and `real_world` match."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())


def name_key(name: str) -> tuple[str, str]:
    """Equal for the spellings of one name. It tells -1 from 1, HER2- from HER2, and 1-2 from 12."""
    is_sign = re.search(r"(?<![^\W_])-\d|[^\W_]-(?![^\W_])", name)
    numbers = re.findall(r"\d+", name)
    marks = [*(["-"] if is_sign else []), *(numbers if len(numbers) > 1 else [])]
    return normalize_name(name), " ".join(marks)


def normalize_path(path: str) -> str:
    """An image's relative path, with normalized folder names and a lower-case file name."""
    folders, _, name = path.rpartition("/")
    return f"{normalize_name(folders)}/{unicodedata.normalize('NFC', name).casefold()}"


def entries(folder: Path, junk: re.Pattern[str] = JUNK) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if not junk.fullmatch(entry.name)), key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def child(folder: Path, name: str) -> Path | None:
    """The subfolder called `name`, in any spelling."""
    matches = [path for path in subfolders(folder) if normalize_name(path.name) == normalize_name(name)]
    if len(matches) > 1:
        raise DataError(
            f"{folder} has several folders for {name}: {truncated_list(p.name for p in matches)}. Keep one."
        )
    return matches[0] if matches else None


def nearest(root: Path, what: str, find: Callable[[Path], list[Path]]) -> Path | None:
    """The shallowest match of `find` at or below `root`. Two matches at that depth raise a `DataError`."""
    level = [root]
    for depth in range(SEARCH_DEPTH + 1):
        if depth:
            level = [path for folder in level for path in subfolders(folder) if os.access(path, os.R_OK | os.X_OK)]
        found = list({path.resolve(): path for folder in level for path in find(folder)}.values())
        found = [path for path in found if path.is_dir()] or found  # an unpacked folder, not the archive beside it
        if len(found) > 1:
            raise DataError(f"Found {what} more than once: {truncated_list(found)}. Give the path of the one to use.")
        if found:
            return found[0]
    return None


def read_text(path: Path, encoding: str | None = None, least_confidence: float = SURE_OF_ENCODING) -> str:
    """`encoding` is that of a file whose bytes do not show theirs."""
    content, usual = path.read_bytes(), chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(content, encoding_era=usual, max_bytes=len(content) + 1, prefer_superset=True)
    if found["encoding"] is None:
        raise DataError(f"{path} is not text. Save it as CSV or plain text.")
    if found["confidence"] >= least_confidence or content.isascii():
        encoding = found["encoding"]
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeError as error:
        raise DataError(
            f"{path} is not in {encoding or 'UTF-8'}, and its encoding cannot be told for sure. Save it as CSV UTF-8, "
            "or name its encoding, such as --data.encoding cp1252 (Western Europe), gbk (China) or cp932 (Japan)."
        ) from error


def read_lines(path: Path) -> list[str]:
    """The lines of a list file that are not blank."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def file_hash(source: str | Path) -> str:
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(content: bytes) -> int:
    """64 bits, as an int64: small enough that a checkpoint can hold one for each image."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def file_stamp(stat: os.stat_result) -> tuple[int, ...]:
    """Changes when a file is edited or replaced, even by a tool that keeps its size and modification time."""
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def hash_of_files(files: Sequence[str | Path], stamp: str, cache_dir: Path) -> str:
    """One hash of the files' contents, in order. `stamp` changes when they do."""
    return remembered(
        cache_dir / "hashes" / stamp[:24],
        lambda: digest(map(file_hash, tqdm(files, desc="Hashing", unit=" files", leave=False, delay=1))),
    )


def remembered(note: Path, compute: Callable[[], str]) -> str:
    """The text of `compute`, kept in the file `note` behind a checksum. A read-only cache computes it each time."""
    with suppress(OSError, ValueError):
        checksum, text = note.read_text().split(maxsplit=1)
        if checksum == digest([text]):
            return text
    text = compute()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest([text])} {text}")
    return text
