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
    import pandas as pd  # slow to import

    kept = index.labels >= 0
    table = pd.crosstab(index.labels[kept], index.domains[kept])
    table = table.reindex(range(len(index.class_names)), columns=range(len(index.domain_names)), fill_value=0)
    if len(table) > MAX_ROWS:
        sizes = Counter(table.sum(axis=1))
        return [f"{classes:,} classes have {size:,} images each." for size, classes in sorted(sizes.items())]
    table.loc[len(table)] = table.sum()
    table.index = [*index.class_names, "(all)"]
    table.columns = pd.Index([name or "images" for name in index.domain_names], name="class")
    return list(table.to_string().splitlines())


def copies_report(contents: Contents, paths: list[str]) -> list[str]:
    """The sets of copies and the groups, with the split in which each image is used."""
    duplicate_groups = defaultdict(list)
    used = {number: split for split, numbers in contents.splits.items() for number in numbers.tolist()}
    for number in np.flatnonzero(contents.is_linked).tolist():
        duplicate_groups[contents.duplicate_groups[number]].append(f"{paths[number]} ({used.get(number, 'unused')})")
    lines = first_few(map(truncated_list, duplicate_groups.values()), MAX_GROUPS)
    return [f"Groups and sets of copies: {len(duplicate_groups):,}", *(f"  {line}" for line in lines)]
