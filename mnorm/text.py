"""Keeps names from other people's files plain text, in a terminal and in a spreadsheet."""

import csv
import io
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

# A terminal would obey these, or reorder the text around them. Tabs and line breaks are harmless.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def show(*lines: object, file: TextIO | None = None) -> None:
    """Prints lines. A control character, or one that the stream's encoding lacks, becomes an escape such as \\x1b."""
    file = file or sys.stdout
    text = CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], "\n".join(map(str, lines)))
    print(encodable(text, file), file=file, flush=True)


def printable(text: str) -> str:
    """Writes what a terminal would obey, or a file could not hold, as an escape such as \\x1b."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def encodable(text: str, file: TextIO) -> str:
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def command_line(*words: object) -> str:
    """The words, quoted for this system's shell. Windows' cmd.exe would keep single quotes."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(list(map(str, words)))


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]], line_end: str = "\r\n") -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows([header, *(map(cell_text, row) for row in rows)])
    return text.getvalue()


def cell_text(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers are left alone."""
    return f"'{value}" if isinstance(value, str) and _is_formula(value) else value


def path_text(path: object) -> str:
    """A path that a spreadsheet would run as a formula gets ./ in front, so that it still names the file."""
    return f"./{path}" if _is_formula(str(path)) else str(path)


def _is_formula(text: str) -> bool:
    return text.lstrip(" ").startswith(FORMULA_STARTS)
