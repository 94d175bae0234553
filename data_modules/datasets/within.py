"""The split of an ordinary classifier, whose validation and test images come from the domains that it trains on."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from data_modules.batches import SPLITS, Split
from data_modules.errors import DataError, truncated_list
from data_modules.seeding import shuffled
from data_modules.storage.files import normalize_path
from data_modules.storage.index import ImageIndex

HELD_OUT = 0.15  # of each class in each domain, for validation and again for the test


class WithinSplit(NamedTuple):
    images: dict[Split, list[int]]
    rule: str  # how the split was made, in words


def within_split(index: ImageIndex, sources: list[int], seed: int, uses_given: bool) -> WithinSplit:
    """Keeps the splits that the files came with, if `uses_given`. The missing ones are drawn from the training part."""
    numbers = np.flatnonzero(np.isin(index.domains, sources)).tolist()
    given = {index.splits[number] for number in numbers} - {"train", ""} if uses_given else set()
    if not any(index.splits[number] not in given for number in numbers):
        given = set()  # there is no training folder
    drawn = [split for split in SPLITS[1:] if split not in given]
    images: dict[Split, list[int]] = {s: [n for n in numbers if s in given and index.splits[n] == s] for s in SPLITS}
    groups: dict[tuple[int, int], dict[int, str]] = defaultdict(dict)
    for number in numbers:
        if index.splits[number] not in given:
            groups[index.domains[number], index.labels[number]][number] = normalize_path(index.names[number])
    for names in groups.values():
        order = shuffled(names, seed)
        count = max(1, round(HELD_OUT * len(order))) if len(order) > len(drawn) else 0
        for place, split in enumerate(drawn):
            images[split] += order[place * count : (place + 1) * count]
        images["train"] += order[len(drawn) * count :]

    if untrained := set(index.labels[numbers].tolist()) - set(index.labels[images["train"]].tolist()):
        raise DataError(
            f"There are no training images of {truncated_list(index.class_names[n] for n in sorted(untrained))}. "
            "Add some, or pool the split folders with --data.split_folders false."
        )
    if not all(images.values()):
        raise DataError(
            "A class needs 3 images, so that one can validate and one test. Add images, or label without training: "
            "mnorm predict --support FOLDER."
        )
    rules = [f"the {' and '.join(s for s in SPLITS if s in given)} images as given"] * bool(given)
    rules += [f"{HELD_OUT:.0%} of each class drawn for {' and for '.join(drawn)}, split_seed {seed}"] * bool(drawn)
    return WithinSplit(images, f"no domain held out; {'; '.join(rules)}")
