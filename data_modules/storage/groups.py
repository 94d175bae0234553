"""Finds which images are of one patient, slide or video, where folders or file names say so, and not a column."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from data_modules.errors import DataError, truncated_list
from data_modules.storage.files import normalize_name
from data_modules.storage.index import ImageFile
from data_modules.storage.options import HELD_OUT

PEOPLE = ("patient", "subject", "participant", "case", "person", "control")
GROUP_WORDS = (*PEOPLE, "lesion", "slide", "video")
NAMED_GROUP = re.compile(rf"(?<![a-z])({'|'.join(GROUP_WORDS)})[ _-]?(?:id[ _-]?)?[a-z]{{0,3}}\d+")  # patient_b07
SHORT_NAME = re.compile(r"(p|pt|id|s|sub)?[ _-]?\d+")  # of a whole folder
MOST_PARTS = 6  # up to so many subfolders that the classes share are views, such as front and back


def unit_of(names: Collection[str]) -> str:
    """What groups with these names, or in a column of this name, are called in a result."""
    for word in GROUP_WORDS:
        if all(word in name.casefold().replace("control", word) for name in names):
            return word
    return "group"


def are_named_as_groups(folders: Collection[str]) -> bool:
    return all(SHORT_NAME.fullmatch(name.casefold()) or NAMED_GROUP.search(name.casefold()) for name in folders)


def level_of_groups(paths: Collection[tuple[str, ...]], class_level: int) -> int | None:
    """Of the levels of folders below the class, the one whose folders are groups."""
    possible, named = {}, []
    for level in range(class_level + 1, max(map(len, paths))):
        pairs = {(path[class_level], path[level]) for path in paths if len(path) > level}
        classes_by_folder = Counter(folder for _, folder in pairs)
        if len(pairs) == len({class_name for class_name, _ in pairs}):  # it divides no class
            continue
        if are_named_as_groups(classes_by_folder):
            named.append(level)
        elif len(classes_by_folder) > MOST_PARTS or max(classes_by_folder.values()) == 1:
            possible[level] = min(classes_by_folder)
    outer = [level for level in possible if not named or level < named[0]]
    says_what_it_is = named and NAMED_GROUP.search(next(p[named[0]] for p in paths if len(p) > named[0]).casefold())
    if says_what_it_is or len(outer) + bool(named) <= 1:
        return next(iter(named or outer), None)
    raise DataError(
        f"Below the classes, more than one level of folders may be the patients or other groups, such as that of "
        f"{possible[outer[0]]}. Name each level, as in --data.levels '[class, part, group]'."
    )


def with_groups_in_paths(files: list[ImageFile]) -> list[ImageFile]:
    """If many paths name their group, as patient007/front.jpg and slide12_x3.png do."""
    top = os.path.commonpath([os.path.dirname(file.source) for file in files])
    grouped = []
    for file in files:
        parts = [*file.source.removeprefix(top).split(os.sep), file.name.rpartition("/")[2]]
        other_parts = [part for part in parts if part not in (file.class_name, file.domain)]
        found = NAMED_GROUP.search("/".join(other_parts).casefold())
        grouped.append(file._replace(group=found[0]) if found else file)
    named = [file for file in grouped if file.group]
    cells = {(file.domain, file.split, file.class_name) for file in named}
    groups = {(file.domain, file.split, file.class_name, file.group) for file in named}
    # case_17.png may just number an image, and subject03_smile.png may repeat its class.
    return grouped if len(cells) < len(groups) < len(named) and 3 * len(named) > len(files) else files


def with_groups_by_split(files: list[ImageFile], span_splits: bool | None) -> list[ImageFile]:
    """For groups that no column gives. Each given split may have numbered its own, or they may be no groups at all."""
    trained = {(file.domain, file.group) for file in files if file.group and file.split == "train"}
    held_out = {(file.domain, file.group) for file in files if file.group and file.split in HELD_OUT}
    recurring = sorted(group for _, group in trained & held_out)
    if span_splits is False and recurring:
        return [file._replace(group=file.group and f"{file.split}/{file.group}") for file in files]
    if span_splits is None and 2 * len(recurring) > len(held_out):
        raise DataError(
            f"The groups {truncated_list(recurring, 3)} occur in training and in a held-out split. If each split "
            "numbers its own, pass --data.groups_span_domains false. If they are the same patients, pass true, and "
            "they are left out of training. If they are no groups, pass --data.columns '{group: null}'."
        )
    return files


def with_groups_by_site(
    files: list[ImageFile], span_domains: bool | None, are_hospitals: bool
) -> tuple[list[ImageFile], str]:
    """Tells patient 3 of one site from patient 3 of another, where each site has numbered its own.

    If that is left open, a name stays one group. The question is returned, for a split that holds a site out.

    Args:
        span_domains: The user's answer, if any.
        are_hospitals: Whether the domains are institutions and the groups people. A slide may go to several scanners.
    """
    groups_of = defaultdict(set)
    for file in files:
        if file.group:
            groups_of[file.domain].add(file.group)
    sites_by_group = Counter(group for groups in groups_of.values() for group in groups)
    recurring = {group for group, sites in sites_by_group.items() if sites > 1}
    if span_domains or not recurring:
        return files, ""

    if span_domains is None:
        if not any(2 * len(groups & recurring) > len(groups) for groups in groups_of.values()):
            return files, ""  # a few patients have been to two sites
        if not (are_hospitals and any(map(_is_first_number, recurring))):
            return files, (
                f"The groups {truncated_list(sorted(recurring), 3)} occur in several domains. If each domain numbers "
                "its own patients or slides, pass --data.groups_span_domains false. If a name is the same one "
                "everywhere, pass true, and the target's groups are left out of training."
            )
    return [file._replace(group=file.group and f"{normalize_name(file.domain)}/{file.group}") for file in files], ""


def _is_first_number(name: str) -> bool:
    numbers: Sequence[str] = re.findall(r"\d+", name)
    return len(numbers) == 1 and int(numbers[0]) <= 1
