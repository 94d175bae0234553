"""Reads a source's dataset_spec.json: its classes, their sizes, and the groups that episodes are drawn from."""

import json
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from data_modules.batches import SPLITS, Split
from data_modules.errors import DataError

SPLIT_KEYS: dict[Split, str] = {"train": "TRAIN", "val": "VALID", "test": "TEST"}
MIN_WAYS = 5
MAX_LEAVES = 392  # per ILSVRC node; the smallest limit that puts every class under an eligible node


class SourceSpec(NamedTuple):
    """One source's classes, keyed by class id.

    Attributes:
        groups: For each split, the sets of classes of which an episode picks one: the whole split, Omniglot's
            alphabets, or the leaves under ILSVRC's nodes.
        whole_groups: Whether an episode takes all of its group, as in ILSVRC, or a random number of its classes.
    """

    names: dict[int, str]
    sizes: dict[int, int]
    groups: dict[Split, list[list[int]]]
    whole_groups: bool = False
    file_pattern: str = "{}.tfrecords"

    def classes(self, split: Split) -> list[int]:
        return sorted({class_id for group in self.groups[split] for class_id in group})


def read_spec(path: Path) -> SourceSpec:
    try:
        spec = json.loads(path.read_bytes())
        names = {int(class_id): name for class_id, name in spec["class_names"].items()}
        if spec["__class__"] == "HierarchicalDatasetSpecification":
            return _hierarchical(spec, names)
        sizes = {int(class_id): int(size) for class_id, size in spec["images_per_class"].items()}
        groups = {"DatasetSpecification": _flat, "BiLevelDatasetSpecification": _two_levels}[spec["__class__"]](spec)
        return SourceSpec(names, sizes, groups, file_pattern=spec["file_pattern"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not a Meta-Dataset spec ({error!r}). Convert this source again.") from error


def _runs(lengths: list[int]) -> list[list[int]]:
    """Cuts the ids 0, 1, 2, ... into consecutive runs of these lengths."""
    return [list(range(start, stop)) for start, stop in pairwise([0, *accumulate(lengths)])]


def _flat(spec: dict[str, Any]) -> dict[Split, list[list[int]]]:
    runs = _runs([spec["classes_per_split"][key] for key in SPLIT_KEYS.values()])
    return {split: [run] if run else [] for split, run in zip(SPLITS, runs, strict=True)}


def _two_levels(spec: dict[str, Any]) -> dict[Split, list[list[int]]]:
    sizes = spec["classes_per_superclass"]
    alphabets = _runs([sizes[str(number)] for number in range(len(sizes))])
    runs = _runs([spec["superclasses_per_split"][key] for key in SPLIT_KEYS.values()])
    return {split: [alphabets[number] for number in run] for split, run in zip(SPLITS, runs, strict=True)}


def _hierarchical(spec: dict[str, Any], names: dict[int, str]) -> SourceSpec:
    ids = {wordnet_id: class_id for class_id, wordnet_id in names.items()}
    groups = {}
    sizes: dict[int, int] = {}
    for split, key in SPLIT_KEYS.items():
        spans = _leaves_under({node["wn_id"]: node["children_ids"] for node in spec["split_subgraphs"][key]})
        groups[split] = [sorted(ids[leaf] for leaf in span) for span in spans if MIN_WAYS <= len(span) <= MAX_LEAVES]
        sizes |= {ids[leaf]: int(spec["images_per_class"][key][leaf]) for span in spans for leaf in span}
    return SourceSpec(names, sizes, groups, whole_groups=True, file_pattern=spec["file_pattern"])


def _leaves_under(children: dict[str, list[str]]) -> list[frozenset[str]]:
    """The leaves under each node, ordered by node id."""

    @cache
    def leaves(node: str) -> frozenset[str]:
        return frozenset().union(*map(leaves, children[node])) or frozenset([node])

    return [leaves(node) for node in sorted(children)]
