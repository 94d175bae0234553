"""Finds which of a table's columns holds the image, the label, the domain, the split and the group."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import chain

from data_modules.errors import DataError, truncated_list
from data_modules.storage.decoding import has_image_suffix
from data_modules.storage.split_names import HELD_OUT, ROLES, ReadingOptions, stricter

NAMES = {  # without case, spaces and signs. The first that a table has is taken
    "path": (
        *("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename"),
        *("image", "images", "img", "photo", "picture", "imageid", "imgid", "idcode", "url", "id", "name"),
    ),
    "label": ("label", "labels", "class", "finelabel"),
    "domain": ("domain",),
    "split": ("split",),
    "group": (
        *("group", "groupid", "patient", "patientid", "subject", "subjectid", "participantid", "caseid"),
        *("lesionid", "slideid", "videoid", "seqid"),
    ),
}
OTHER_LABELS = (  # none of these goes before another
    *("classname", "labelname", "category", "categoryname", "choice", "choices", "target", "level", "diagnosis"),
    *("dx", "species", "breed", "grade", "tag", "y", "annotation", "classid", "labelid", "categoryid"),
)
OTHER_SPLITS = ("subset", "partition", "splitname", "datasplit")
TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
Columns = dict[str, list[str]]  # the cells of each role that a table has


def _key(name: object) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", str(name)).casefold())


def header_score(cells: Sequence[str], options: ReadingOptions) -> int:
    """How many of a line's cells are known names of columns."""
    known = {
        *chain(*NAMES.values()),
        *OTHER_LABELS,
        *map(_key, filter(None, (options.columns or {}).values())),
    }
    return len(known.intersection(map(_key, cells)))


def choose_columns(
    table: object,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    options: ReadingOptions,
    may_be_other: bool = False,
) -> Columns:
    """By `options.columns`, or else by the usual names, or else by what the cells hold.

    Args:
        table: What messages call it.
        may_be_other: Whether the table may be about something else, and so lack the columns that `options` name.
    """
    cells = [[row[number] for row in rows] for number in range(len(header))]
    keys, given = list(map(_key, header)), options.columns or {}
    free, chosen = list(range(len(header))), {}

    def take(role: str, numbers: list[int]) -> None:
        if role in chosen or not numbers:
            return
        if any(cells[number] != cells[numbers[0]] for number in numbers):
            raise DataError(
                f"{table} has several columns that may be the {role}: {truncated_list(header[n] for n in numbers)}. "
                f"Rename all but one, or choose one with --data.columns '{{{role}: {header[numbers[0]]}}}'."
            )
        chosen[role] = cells[numbers[0]]
        free[:] = [number for number in free if number not in numbers]

    for role, name in given.items():
        if name is None or (_key(name) in ("null", "none") and _key(name) not in keys):
            chosen[role] = []
        elif _key(name) in keys:
            take(role, [number for number, key in enumerate(keys) if key == _key(name)])
        elif not may_be_other:
            raise DataError(f"{table} has no column {name}. Set data.columns to one of: {truncated_list(header, 12)}.")
    take("path", [number for number in free if keys[number] == "path"])
    of_files = [number for number in free if 2 * sum(map(has_image_suffix, cells[number])) > len(rows)]
    for role in ROLES[:-1] if options.literal else ROLES:
        for name in NAMES[role]:
            take(role, [n for n in (of_files or free if role == "path" else free) if keys[n] == name and n in free])
    take("path", [number for number in of_files if number in free])
    if not options.literal:
        take("label", [number for number in free if keys[number] in OTHER_LABELS])
        take("split", [n for n in free if keys[n] in OTHER_SPLITS or _holds_splits(cells[n], options)])
        flags = {options.split_of(header[n]): n for n in free if _holds_truths(cells[n])}
        if "split" not in chosen and (flags := {s: n for s, n in flags.items() if s in ("train", *HELD_OUT)}):
            chosen["split"] = _flagged_splits({split: cells[number] for split, number in flags.items()})
            free[:] = [number for number in free if number not in flags.values()]
        others = [number for number in free if keys[number] not in ("", "unnamed0", "index", "id")]
        if "label" not in chosen and (labels := _one_hot({header[number]: cells[number] for number in others})):
            chosen["label"] = labels
    return {role: own for role, own in chosen.items() if own}


def no_column(role: str, table: object, header: Sequence[str]) -> DataError:
    return DataError(
        f"{table} has the columns {truncated_list(header, 12)}, and none is known as the {role}. Rename one to {role}, "
        f"or choose it with --data.columns '{{{role}: NAME}}'."
    )


def _holds_splits(cells: list[str], options: ReadingOptions) -> bool:
    """Whether most of a column's few values mark a split, and some hold images out."""
    values = set(cells) - {""}
    splits = [options.split_of(value) for value in values] if len(values) < 20 else []
    return (
        2 * splits.count("") <= len(splits)
        and not {*splits}.isdisjoint(HELD_OUT)
        and ("train" in splits or any(map(options.is_only_a_split, values)))
    )


def _holds_truths(cells: list[str]) -> bool:
    return {TRUTH.get(cell.casefold()) for cell in cells} == {True, False}


def _flagged_splits(flags: Mapping[str, list[str]]) -> list[str]:
    """From columns such as is_valid and is_train."""
    rest = "test" if "train" in flags else "train"
    rows = zip(*flags.values(), strict=True)
    marked = ([split for split, cell in zip(flags, row, strict=True) if TRUTH[cell.casefold()]] for row in rows)
    return [stricter(*own) or rest for own in marked]


def _one_hot(columns: Mapping[str, list[str]]) -> list[str]:
    """The labels, if the columns are classes, and each row has a 1 in at most one of them and otherwise 0."""
    labels = []
    for row in zip(*columns.values(), strict=True):
        ones = [name for name, cell in zip(columns, row, strict=True) if cell not in ("0", "0.0")]
        if len(columns) < 2 or len(ones) > 1 or not {*row} <= {"0", "0.0", "1", "1.0"}:
            return []
        labels.append(ones[0] if ones else "")
    return labels
