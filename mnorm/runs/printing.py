"""Prints text that may hold names from other people's files."""

import re
import sys
from typing import TextIO

# A terminal would obey these, or reorder the text around them. Tabs and line breaks are harmless.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def show(*lines: object, file: TextIO | None = None) -> None:
    """Writes a control character, or one that the stream's encoding lacks, as an escape such as \\x1b."""
    file = file or sys.stdout
    text = CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], "\n".join(map(str, lines)))
    print(encodable(text, file), file=file, flush=True)


def encodable(text: str, file: TextIO) -> str:
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
