"""Random choices as pure functions of their place, so that no state needs saving or sharing."""

import hashlib
from collections.abc import Iterable

import numpy as np


def digest(parts: Iterable[object]) -> str:
    """A hash of a sequence of names and numbers."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(f"{part}\0".encode(errors="surrogateescape"))
    return hasher.hexdigest()


def random_state(*place: object) -> np.random.RandomState:
    """The generator for one place, such as (seed, split, episode number)."""
    # RandomState, not Generator: NumPy keeps only its draws the same from release to release.
    return np.random.RandomState(np.random.PCG64(int(digest(place), 16)))


def draw_seed(rng: np.random.RandomState) -> int:
    return int(rng.randint(2**31 - 1))


def shuffled(names: dict[int, str], seed: int) -> list[int]:
    """The keys, in a random order that depends on the seed and their names, and on nothing else."""
    return sorted(names, key=lambda number: digest((seed, names[number])))
