"""Reports on the images: their counts, their duplicates, and those that are read too dark."""

from collections import Counter, defaultdict

import numpy as np

from data_modules.batches import Split
from data_modules.errors import truncated_list
from data_modules.storage.cache import ImageCache
from data_modules.storage.decoding import FULL_RANGE
from data_modules.storage.index import ImageIndex

MAX_ROWS = 400  # a longer table, such as Omniglot's, is replaced by a summary
MAX_DUPLICATES = 20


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


def duplicate_report(index: ImageIndex, cache: ImageCache, splits: dict[Split, np.ndarray]) -> list[str]:
    """Groups of images with the same cached pixels, first those that span splits or domains."""
    copies = defaultdict(list)
    for number in np.flatnonzero(index.labels >= 0).tolist():
        copies[int(cache.hashes[number, 1])].append(number)
    split_of = {number: split for split, numbers in splits.items() for number in numbers.tolist()}

    spanning: list[str] = []
    within: list[str] = []
    for group in (group for group in copies.values() if len(group) > 1):
        places = {(split_of.get(number), index.domains[number]) for number in group}
        line = truncated_list(f"{index.names[number]} ({split_of.get(number, 'unused')})" for number in group)
        (spanning if len(places) > 1 else within).append(f"  {line}")

    lines = []
    for title, groups in (("across splits or domains", spanning), ("within one split and domain", within)):
        lines += [f"Sets of duplicates {title}: {len(groups):,}", *groups[:MAX_DUPLICATES]]
        lines += [f"  and {len(groups) - MAX_DUPLICATES:,} more"] * (len(groups) > MAX_DUPLICATES)
    return lines


def bit_depth_warnings(index: ImageIndex, cache: ImageCache, bit_depth: int | None) -> list[str]:
    """For each domain whose 16-bit images do not span their range. One dark image among bright ones is no fault."""
    lines, needed = [], cache.used_bits[:, 0].max()
    for number, domain in enumerate(index.domain_names):
        grey, colour = cache.used_bits[index.domains == number].max(0, initial=0).tolist()
        where = f" of {domain}" if domain else ""
        if bit_depth is None and grey and grey not in FULL_RANGE:
            fix = f"Set --data.bit_depth {needed}."
            if needed in FULL_RANGE:
                fix = "Those of other domains use all 16, so scale these up, or accept it with --data.bit_depth 16."
            lines.append(
                f"WARNING: the 16-bit grey images{where} hold values of {grey} bits, so they are read far too "
                f"{'dark' if grey < 16 else 'bright'}. {fix}"
            )
        if bit_depth != 16 and colour and colour not in FULL_RANGE:
            lines.append(
                f"WARNING: the 16-bit colour images{where} hold values of at most {colour} bits, and only their upper "
                "8 bits are read, so they are far too dark. Scale them to the range of 8 or 16 bits, and save them."
            )
    return lines
