"""Finds which images are of one patient, slide or video, where folders or file names say so, and not a column."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from data_modules.errors import truncated_list
from data_modules.storage.index import ImageFile

PEOPLE = ("patient", "subject", "participant", "case", "person")
GROUP_WORDS = (*PEOPLE, "lesion", "slide", "video")
NAMED_GROUP = re.compile(rf"(?<![a-z])({'|'.join(GROUP_WORDS)})[ _-]?(?:id[ _-]?)?[a-z]{{0,3}}\d+")  # patient_b07
MOST_PARTS = 6  # up to so many subfolders that the classes share are views, such as front and back


def unit_of(names: Collection[str]) -> str:
    """What groups with these names, or in a column of this name, are called in a result."""
    for word in GROUP_WORDS:
        if all(word in name.casefold() for name in names):
            return word
    return "group"


def are_named_as_groups(folders: Collection[str]) -> bool:
    return all(name.isdecimal() or NAMED_GROUP.search(name.casefold()) for name in folders)


def level_of_groups(paths: Collection[tuple[str, ...]], class_level: int) -> int | None:
    """Of the levels of folders below the class, the outermost whose folders are groups."""
    for level in range(class_level + 1, max(map(len, paths))):
        pairs = {(path[class_level], path[level]) for path in paths if len(path) > level}
        classes_by_folder = Counter(folder for _, folder in pairs)
        divides_a_class = len(pairs) > len({class_name for class_name, _ in pairs})
        are_views = len(classes_by_folder) <= MOST_PARTS and max(classes_by_folder.values()) > 1
        if divides_a_class and (not are_views or are_named_as_groups(classes_by_folder)):
            return level
    return None


def with_groups_in_paths(files: list[ImageFile]) -> list[ImageFile]:
    """If every path names its group, as patient007/front.jpg and slide12_x3.png do."""
    top = os.path.commonpath([os.path.dirname(file.source) for file in files])
    named = []
    for file in files:
        parts = [*file.source.removeprefix(top).split(os.sep), file.name.rpartition("/")[2]]
        other_parts = [part for part in parts if part not in (file.class_name, file.domain)]
        if (found := NAMED_GROUP.search("/".join(other_parts).casefold())) is None:
            return files
        named.append(file._replace(group=found[0]))
    cells = {(file.domain, file.split, file.class_name) for file in named}
    groups = {(file.domain, file.split, file.class_name, file.group) for file in named}
    # case_17.png may just number an image, and subject03_smile.png may repeat its class.
    return named if len(cells) < len(groups) < len(named) else files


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
    return [file._replace(group=file.group and f"{file.domain}/{file.group}") for file in files], ""


def _is_first_number(name: str) -> bool:
    numbers: Sequence[str] = re.findall(r"\d+", name)
    return len(numbers) == 1 and int(numbers[0]) <= 1
