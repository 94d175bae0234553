"""What `mnorm data` shows of the images: their counts, their copies and their groups."""

from collections import Counter, defaultdict

import numpy as np

from data_modules.copies import Contents
from data_modules.errors import first_few, truncated_list
from data_modules.storage.index import ImageIndex

MAX_ROWS = 400  # a longer table, such as Omniglot's, is replaced by a summary
MAX_GROUPS = 20


def count_table(index: ImageIndex) -> list[str]:
    """Images by class and domain."""
    counts = Counter(zip(index.labels.tolist(), index.domains.tolist(), strict=True))
    table = np.array([[counts[c, d] for d in range(len(index.domain_names))] for c in range(len(index.class_names))])
    if len(table) > MAX_ROWS:
        sizes = Counter(table.sum(1).tolist())
        return [f"{classes:,} classes have {size:,} images each." for size, classes in sorted(sizes.items())]
    rows = [
        ["class", *(name or "images" for name in index.domain_names)],
        *([name, *map(str, row)] for name, row in zip(index.class_names, table, strict=True)),
        ["(all)", *map(str, table.sum(0))],
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def copies_report(contents: Contents, paths: list[str]) -> list[str]:
    """The sets of copies and the groups, with the split in which each image is used."""
    duplicate_groups = defaultdict(list)
    used = {number: split for split, numbers in contents.splits.items() for number in numbers.tolist()}
    for number in np.flatnonzero(contents.is_linked).tolist():
        duplicate_groups[contents.duplicate_groups[number]].append(f"{paths[number]} ({used.get(number, 'unused')})")
    lines = first_few(map(truncated_list, duplicate_groups.values()), MAX_GROUPS)
    return [f"Groups and sets of copies: {len(duplicate_groups):,}", *(f"  {line}" for line in lines)]
