"""Finds which of a table's columns holds the image, the label, the domain, the split and the group."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from data_modules.errors import DataError, truncated_list
from data_modules.storage.decoding import has_image_suffix
from data_modules.storage.options import HELD_OUT, ROLES, ReadingOptions, stricter

GROUPS = ("group", "patient", "subject", "participant", "case", "lesion", "slide", "video", "seq")
NAMES = {  # as `plain_name` gives them. The first that a table has is taken
    "path": (
        *("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename"),
        *("image", "images", "img", "photo", "picture", "imageid", "imgid", "idcode", "url", "id", "name"),
    ),
    "label": ("label", "labels", "class", "finelabel"),
    "domain": ("domain",),
    "split": ("split",),
    "group": (*GROUPS[:3], *(group + number for group in GROUPS for number in ("id", "no", "nr", "number"))),
}
INSTITUTIONS = ("hospital", "center", "centre", "clinic", "institution", "lab")  # a site may also be one on the body
ENDINGS = ("", "id", "no", "nr", "number", "name", "code")
OTHER_DOMAINS = [
    word + ending for word in (*INSTITUTIONS, "laboratory", "site", "scanner", "camera") for ending in ENDINGS
]
LARGEST_GROUPS_FIRST = [  # a patient has several slides
    "group",
    *(word + ending for word in ("patient", "subject", "participant", "case") for ending in ENDINGS),
    *(f"{word}id" for word in ("group", "p", "person", "donor", "animal")),
    *(word + ending for word in ("lesion", "slide", "wsi", "video") for ending in ENDINGS),
    *(f"{word}id" for word in ("specimen", "study", "exam", "clip", "recording")),
]
OTHER_LABELS = (  # none of these goes before another
    *("classname", "labelname", "category", "categoryname", "choice", "choices", "target", "level", "diagnosis"),
    *("dx", "species", "breed", "grade", "tag", "y", "annotation", "classid", "labelid", "categoryid"),
)
OTHER_SPLITS = ("subset", "partition", "splitname", "datasplit")
FEW_KINDS = 10
YES = {"1", "yes", "y", "x", "true", "wahr", "vrai", "verdadero", "verdadeiro", "vero"}  # Excel translates TRUE
NO = {"0", "no", "n", "", "false", "falsch", "faux", "falso"}
MISSING = re.compile(r"#(N[AVDB]|\w/\w|\S+[!?])|n/a|<na>|NaN|NULL|\?+", re.IGNORECASE)  # as programs write a gap
NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})([.,]0+|(\.\d+)?[eE]\+\d\d)?")  # but not a code such as 007 or 1.10
Lines = dict[int, list[str]]  # the cells of each line that is not blank, by its number


class Row(NamedTuple):
    """One image of a table. `path` is its cell until its file is found. A role that the table lacks is empty."""

    table: "Table"
    line: int
    path: str
    label: str
    domain: str
    split: str
    group: str
    file_name: str = ""

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.table}"


class Table:
    """A text file, a workbook's sheet or a parquet file.

    Attributes:
        column_names: Once `columns` has been read, the name of each role's column.
        spare_columns: Likewise, the cells of the columns that have no role and might be the label.
        has_guessed_domain: Whether its domains are those of a column such as site, which a run may not need.
    """

    def __init__(self, path: Path, header: list[str], lines: Lines, options: ReadingOptions, sheet: str = "") -> None:
        self.path, self.header, self.lines, self.options, self.sheet = path, header, lines, options, sheet
        self.name = re.sub(r"[-_.]?\d+(-of-.*)?$", "", path.stem)  # without a shard's number
        self.column_names: dict[str, str] = {}
        self.spare_columns: dict[str, list[str]] = {}
        self.has_guessed_domain = False

    def __str__(self) -> str:
        return f"{self.path} ({self.sheet})" if self.sheet else str(self.path)

    @property
    def title(self) -> str:
        """The name that may mark its split: its sheet's, its file's, or its folder's, as in test/metadata.csv."""
        names = (self.sheet, self.name, self.path.parent.name)
        return next(chain(filter(self.options.split_of, names), filter(None, names)), "")

    def rows(self) -> list[Row]:
        cells = (self.columns.get(role, [""] * len(self.lines)) for role in ROLES)
        return [Row(self, *row) for row in zip(self.lines, *cells, strict=True)]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The cells of each role: by `options.columns`, or else by the usual names, or else by what the cells hold."""
        options, keys = self.options, list(map(plain_name, self.header))
        raw = list(map(list, zip(*map(self._whole_line, self.lines), strict=True)))
        cells = raw if options.literal else list(map(_tidied, raw))
        free, chosen = list(range(len(raw))), {}

        def named(names: Iterable[str]) -> list[int]:
            return [number for name in names for number in free if keys[number] == name]

        def take(role: str, numbers: list[int]) -> None:
            if role in chosen or not numbers:
                return
            chosen[role] = column = (raw if role == "path" else cells)[numbers[0]]
            self.column_names[role] = self.header[numbers[0]]
            # A class's name and its number say the same.
            says_more = len({*zip(*(cells[n] for n in numbers), strict=True)}) > min(len({*cells[n]}) for n in numbers)
            if any(cells[n] != cells[numbers[0]] for n in numbers) and (says_more or len({*column}) == len(column)):
                names = [self.header[number] for number in numbers]
                raise DataError(
                    f"{self} has several columns that may be the {role}: {truncated_list(names)}. "
                    f"Rename all but one, or choose one with --data.columns '{{{role}: {names[0]}}}'."
                )
            free[:] = [number for number in free if number not in numbers]

        for role, name in (options.columns or {}).items():
            take(role, named([plain_name(name)]) if name else [])
            chosen.setdefault(role, [])
        take("path", named(["path"]))
        of_files = [number for number in free if 2 * sum(map(has_image_suffix, raw[number])) > len(self.lines)]
        if options.has_latest_rules:
            take(
                "group", [n for n in named(LARGEST_GROUPS_FIRST) if keys[n] in NAMES["group"] or _are_ids(cells[n])][:1]
            )
        for role in ROLES[:-1] if options.literal else ROLES:
            for name in NAMES[role]:
                take(role, [n for n in named([name]) if n in of_files or role != "path" or not of_files])
        take("path", [number for number in of_files if number in free])
        if not options.literal:
            take("label", named(OTHER_LABELS))
            if options.has_latest_rules and "domain" not in chosen:
                # Without a label, a column of 0 and 1 is a class.
                take("domain", [n for n in named(OTHER_DOMAINS) if "label" in chosen or {*cells[n]} - {"0", "1"}][:1])
                self.has_guessed_domain = "domain" in chosen
            take("split", [n for n in free if keys[n] in OTHER_SPLITS or _holds_splits(cells[n], options)])
            others = {self.header[n]: cells[n] for n in free if keys[n] not in ("", "unnamed0", "index", "id")}
            if "label" not in chosen and (labels := _one_hot(others)):  # then even `train` is a class
                chosen["label"], others = labels, {}
            flags = {
                name: column for name, column in others.items() if options.is_only_a_split(name) and len({*column}) <= 3
            }
            chosen.setdefault("label", _one_hot({name: column for name, column in others.items() if name not in flags}))
            if "split" not in chosen:
                chosen["split"] = self._flagged_splits(flags)
            self.spare_columns = {
                name: column
                for name, column in others.items()
                if name not in flags and 1 < len({*column}) < len(column)
            }
        return {role: column for role, column in chosen.items() if column}

    def _whole_line(self, number: int) -> list[str]:
        """A cell for each column."""
        cells, width = self.lines[number], len(self.header)
        if any(cells[width:]):
            raise DataError(f"Line {number} of {self} has more cells than the header. Quote a name that has a comma.")
        # A quote that is never closed swallows the rows below it. A note of several lines does not look like rows.
        may_be_open = self.path.suffix.lower() in (".csv", ".tsv", ".txt") and not self.options.literal
        for line in (line for cell in cells if may_be_open for line in cell.split("\n")[1:]):
            inner = [cell.strip(' "') for cell in re.split("[,;\t|]", line)]
            is_full = len(re.split("[,;\t|](?! )", line)) >= width  # prose has a space after a comma
            if is_full or (len(inner) > 1 and any(map(has_image_suffix, inner))):
                raise DataError(f'Line {number} of {self} opens a quote (") that it does not close. Delete the quote.')
        return (cells + [""] * width)[:width]

    def _flagged_splits(self, flags: dict[str, list[str]]) -> list[str]:
        """From columns such as is_valid and is_train."""
        marks = []
        for name, cells in flags.items():
            values, split = set(map(str.casefold, cells)), self.options.split_of(name)
            if not values <= YES | NO:
                raise DataError(
                    f"The column {name} of {self} may mark a split, but holds {truncated_list(sorted({*cells}))}. "
                    "Write 1 and 0, or if it marks none, pass --data.columns '{split: null}'."
                )
            if values & YES and values & NO and split in ("train", *HELD_OUT):
                marks.append([split if cell.casefold() in YES else "" for cell in cells])
        rest = "test" if any("train" in row_marks for row_marks in marks) else "train"
        return [stricter(*row_marks) or rest for row_marks in zip(*marks, strict=True)]


def check_columns(tables: Sequence[Table], roles: Iterable[str]) -> None:
    """Each role must have a column in one of the tables."""
    for role in roles:
        if not any(role in table.columns for table in tables):
            raise DataError(
                f"{tables[0]} has the columns {truncated_list(tables[0].header, 12)}, and none is known as the {role}. "
                f"Rename one to {role}, or choose it with --data.columns '{{{role}: NAME}}'."
            )


def known_names(cells: Sequence[str], options: ReadingOptions) -> int:
    """How many of a line's cells are names of columns."""
    known = {*chain(*NAMES.values()), *OTHER_LABELS, *map(plain_name, options.named_columns.values())}
    return len(known.intersection(map(plain_name, cells)))


def plain_name(name: object) -> str:
    """Without case, spaces and signs."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def _tidied(cells: list[str]) -> list[str]:
    """Without the differences that nobody sees or means: odd spaces, invisible characters, and 1.0 for 1."""

    def tidy(cell: str) -> str:
        text = " ".join(re.sub("[\0\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff\xad]", "", cell).split())
        number = NUMBER.fullmatch(unicodedata.normalize("NFKC", text))
        if number and (value := float(number[0].replace(",", "."))).is_integer():
            return str(int(value))
        return "" if MISSING.fullmatch(text) else unicodedata.normalize("NFC", text)

    tidied = {cell: tidy(cell) for cell in set(cells)}
    return [tidied[cell] for cell in cells]


def _are_ids(cells: list[str]) -> bool:
    """As opposed to a few kinds, such as case and control, or to a class's column of 0 and 1."""
    values = set(cells) - {"", "0", "1"}
    return len(values) > FEW_KINDS or any(map(re.compile(r"\d").search, values))


def _holds_splits(cells: list[str], options: ReadingOptions) -> bool:
    """Whether most of a column's few values mark a split, and some hold images out."""
    values = set(cells) - {""}
    splits = [options.split_of(value) for value in values] if len(values) < 20 else []
    is_plain = "train" in splits or any(map(options.is_only_a_split, values))
    return 2 * splits.count("") <= len(splits) and not {*splits}.isdisjoint(HELD_OUT) and is_plain


def _one_hot(columns: dict[str, list[str]]) -> list[str]:
    """The labels, if the columns are classes, and each row has a 1 in at most one of them and otherwise 0."""
    rows = list(zip(*columns.values(), strict=True))
    if len(columns) < 2 or any(row.count("1") > 1 or not {*row} <= {"0", "1"} for row in rows):
        return []
    return [list(columns)[row.index("1")] if "1" in row else "" for row in rows]
