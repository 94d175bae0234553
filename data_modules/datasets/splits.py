"""Splits of domains, of classes and of images, drawn by seed where the data gives none.

Results store a split's `rule` and reports compare it, so the wording of a rule must not change.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from data_modules.batches import SPLITS, Split
from data_modules.errors import DataError, truncated_list
from data_modules.protocol import WITHIN_DOMAINS
from data_modules.seeding import shuffled
from data_modules.storage.files import name_key, normalize_name, normalize_path
from data_modules.storage.index import ImageIndex

NO_TARGET = -1
SOURCE_SHARE = 0.1  # of each source domain, for validation
CLASS_SHARE = 0.15  # of each class in each domain, for validation and again for the test, when no domain is held out
POOL = "--data.split_folders false pools the given splits and draws new ones."


class HeldOut(NamedTuple):
    """The target and the sources, as positions in a list of domain names. The target may be `NO_TARGET`."""

    target: int
    sources: list[int]


class TaskClass(NamedTuple):
    """A class that episodes can draw. On Omniglot, each rotation of a character is a separate class."""

    label: int
    quarter_turns: int = 0


class ClassSplit(NamedTuple):
    """A few-shot split."""

    classes: dict[Split, list[TaskClass]]
    rule: str  # how the split was made, in words


class SourceSplit(NamedTuple):
    """A domain generalization split."""

    images: dict[int, tuple[list[int], list[int]]]  # for each source domain, its training and validation images
    rule: str


class ImageSplit(NamedTuple):
    """The numbers of each split's images."""

    images: Mapping[Split, Sequence[int] | np.ndarray]
    rule: str


def is_no_target(target: str | None, names: list[str]) -> bool:
    """A domain that is really called none can still be held out."""
    return target is not None and str(target).lower() == "none" and "none" not in map(normalize_name, names)


def find_name(name: str | None, names: list[str], aliases: Mapping[str, int] | None = None) -> int | None:
    """The place of a domain or a class among `names`, however it is spelled."""
    exact = {**(aliases or {}), **{name: number for number, name in enumerate(names)}}
    by_key = {name_key(name): number for number, name in enumerate(names)}
    return None if name is None else exact.get(str(name), by_key.get(name_key(str(name))))


def choose_domains(
    title: str,
    names: list[str],
    target: str | None,
    sources: list[str] | None,
    aliases: Mapping[str, int] | None = None,
    may_be_none: bool = False,
) -> HeldOut:
    """Without `sources`, all domains but the target are sources. `aliases` are other names that a user may give."""

    def number(key: str, name: str | None, other_choice: str = "") -> int:
        if (found := find_name(name, names, aliases)) is None:
            problem = "needs a domain to hold out" if name is None else f"has no domain {name!r}"
            if key == "target" and name == "all":
                other_choice = " The value `all` works only with `mnorm fit` and mnorm.fit_each_target."
            raise DataError(f"{title} {problem}. Set --data.{key} to one of: {', '.join(names)}.{other_choice}")
        return found

    if may_be_none and is_no_target(target, names):
        held_out = NO_TARGET
    else:
        held_out = number("target", target, " Or set it to none, to train on all." if may_be_none else "")
    others = [other for other in range(len(names)) if other != held_out]
    chosen = others if sources is None else sorted({number("sources", name) for name in sources})
    if held_out in chosen or not chosen:
        raise DataError(
            "Training needs source domains other than the target. "
            f"Set --data.sources to some of: {', '.join(names[other] for other in others)}."
        )
    return HeldOut(held_out, chosen)


def unrotated(labels: dict[Split, list[int]]) -> dict[Split, list[TaskClass]]:
    return {split: [TaskClass(label) for label in split_labels] for split, split_labels in labels.items()}


def seeded_class_split(index: ImageIndex, seed: int, train: int, val: int) -> ClassSplit:
    """Draws `train` training classes and `val` validation classes. The rest are test classes."""
    order = shuffled(dict(enumerate(map(normalize_name, index.class_names))), seed)
    parts = (order[:train], order[train : train + val], order[train + val :])
    labels = {split: sorted(part) for split, part in zip(SPLITS, parts, strict=True)}
    return ClassSplit(unrotated(labels), f"classes drawn with split_seed {seed}")


def marked_class_split(index: ImageIndex, seed: int, where: object) -> ClassSplit:
    """The classes as their images are marked. Without any for validation, a third of the training classes are drawn."""
    given = index.labels_by_split()
    if "" in given or not {"train", "test"} <= given.keys():
        raise DataError(f"{where} needs all of its images in train, test and optionally val splits. {POOL}")
    labels = {split: given[split] for split in SPLITS if split in given}
    check_disjoint_classes(index, labels, where, POOL)
    if "val" in labels:
        return ClassSplit(unrotated(labels), "the train, val and test folders")
    order = shuffled({label: normalize_name(index.class_names[label]) for label in labels["train"]}, seed)
    labels["val"], labels["train"] = sorted(order[: len(order) // 3]), sorted(order[len(order) // 3 :])
    return ClassSplit(
        unrotated(labels), f"the test folder; a third of train's classes drawn for validation, seed {seed}"
    )


def check_disjoint_classes(index: ImageIndex, labels: Mapping[Split, Iterable[int]], where: object, fix: str) -> None:
    """Raises a `DataError` if a class, in any spelling, is in two splits."""
    names = {split: {name_key(n := index.class_names[i]): n for i in labels[split]} for split in labels}
    for first, second in combinations(names, 2):
        if shared := [name for key, name in names[first].items() if key in names[second]]:
            raise DataError(
                f"In {where}, {first} and {second} share the classes {truncated_list(shared)}. Few-shot learning "
                f"tests on unseen classes. {fix}"
            )


def seeded_source_split(index: ImageIndex, sources: list[int], seed: int, keeps_marks: bool = False) -> SourceSplit:
    """Draws each source domain's validation images.

    With `keeps_marks`, a source that has images marked val validates on those, and those marked test are not used.
    """
    marks = np.array(index.splits if keeps_marks else [""] * len(index.names))

    def marked(source: int, *splits: str) -> list[int]:
        return list(np.flatnonzero((index.domains == source) & np.isin(marks, splits)).tolist())

    images = {s: (marked(s, "train") or marked(s, ""), val) for s in sources if (val := marked(s, "val"))}
    cells = {source: marked(source, "train", "") for source in sources if source not in images}
    for source, drawn in zip(cells, _draw(index, cells.values(), SOURCE_SHARE, ["val"], seed), strict=True):
        images[source] = drawn["train"], drawn["val"]
    if untrained := [index.domain_names[source] for source in sources if not images[source][0]]:
        raise DataError(
            f"All images of {truncated_list(untrained)} are marked as held out. Name the domains to train on with "
            f"--data.sources. Or {POOL}"
        )
    if not cells:
        return SourceSplit(images, "the sources' train and val folders; all of the target is tested")
    rule = f"{SOURCE_SHARE:.0%} of each source held out with split_seed {seed}"
    if any(len(cell) < (index.domains == source).sum() for source, cell in cells.items()) or len(cells) < len(sources):
        rule += ", from its training images, where it has no val images"
    return SourceSplit(images, rule)


def in_domain_split(index: ImageIndex, sources: list[int], seed: int, keeps_marks: bool = False) -> ImageSplit:
    """The split of an ordinary classifier, which validates and tests in the domains that it trains on.

    With `keeps_marks` it keeps the splits that the files came with, and draws the missing ones from the training part.
    """
    numbers = np.flatnonzero(np.isin(index.domains, sources)).tolist()
    marks = index.splits if keeps_marks else [""] * len(index.names)
    images: dict[Split, list[int]] = {split: [n for n in numbers if marks[n] == split] for split in SPLITS[1:]}
    given, missing = [split for split in images if images[split]], [split for split in images if not images[split]]
    cells = defaultdict(list)
    for number in numbers:
        if marks[number] in ("train", ""):
            cells[index.domains[number], index.labels[number]].append(number)
    if untrained := set(index.labels[numbers].tolist()) - {label for _, label in cells}:
        names = truncated_list(index.class_names[label] for label in sorted(untrained))
        raise DataError(f"All images of {names} are marked as held out. Add training images. Or {POOL}")

    for drawn in _draw(index, cells.values(), CLASS_SHARE, missing, seed):
        for split, members in drawn.items():
            images.setdefault(split, []).extend(members)
    if not all(images.values()):
        raise DataError(
            "A class needs 3 images that are not copies of each other, nor of one group, so that one can validate "
            "and one test. Add images, or label without training: mnorm predict --support FOLDER. If a column or the "
            "subfolders are wrongly taken for groups, pass --data.columns '{group: null}'."
        )
    rules = []
    if given:
        rules.append(f"the {' and '.join(given)} images as given")
    if missing:
        rules.append(f"{CLASS_SHARE:.0%} of each class drawn for {' and for '.join(missing)}, split_seed {seed}")
    return ImageSplit(images, WITHIN_DOMAINS + "; ".join(rules))


def _draw(
    index: ImageIndex, cells: Iterable[list[int]], share: float, held_out: Sequence[Split], seed: int
) -> Iterable[dict[Split, list[int]]]:
    """For each cell of images, draws about `share` of it for each `held_out` split, and leaves the rest for training.

    A group of `index.groups` goes into one split as a whole, even if it spans cells.
    """
    split_of: dict[str | int, Split] = {}
    for cell in cells:
        groups: dict[str | int, list[int]] = defaultdict(list)
        for number in cell:
            groups[index.groups[number] or number].append(number)
        # A group is ordered by one of its names, so a large one is no likelier to come first than a small one.
        names = {
            members[0]: normalize_path(index.names[members[0]])
            for key, members in groups.items()
            if key not in split_of
        }
        free = [index.groups[number] or number for number in shuffled(names, seed)]
        drawn: dict[Split, list[int]] = {split: [] for split in (*held_out, "train")}
        for key in groups.keys() & split_of.keys():
            drawn[split_of[key]] += groups[key]

        for place, split in enumerate(held_out if len(groups) > len(held_out) else ()):
            wanted = max(1, round(share * len(cell)))
            spare = len(free) - sum(not drawn[later] for later in list(drawn)[place + 1 :])
            for key in _filling({key: len(groups[key]) for key in free}, len(drawn[split]), wanted)[: max(spare, 0)]:
                split_of[key] = split
                drawn[split] += groups[key]
            free = [key for key in free if key not in split_of]
        for key in free:
            split_of[key] = "train"
            drawn["train"] += groups[key]
        yield {split: sorted(members) for split, members in drawn.items()}


def _filling(sizes: dict[str | int, int], count: int, wanted: int) -> list[str | int]:
    """In order, the groups that bring `count` nearer to `wanted`. A split that would stay empty gets the smallest."""
    taken = []
    for key, size in sizes.items():
        if size < 2 * (wanted - count):
            taken.append(key)
            count += size
    return taken if count else sorted(sizes, key=sizes.__getitem__)[:1]
