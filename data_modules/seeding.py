"""Random generators that are seeded by a key, so that no generator state has to be saved or shared."""

import hashlib
from collections.abc import Iterable

import numpy as np


def digest(parts: Iterable[object]) -> str:
    """A hash of a sequence of names and numbers."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(f"{part}\0".encode(errors="surrogateescape"))
    return hasher.hexdigest()


def random_state(*key: object) -> np.random.RandomState:
    """A new generator for a key, such as (seed, split, episode number)."""
    # NumPy guarantees the same draws across releases for RandomState, but not for Generator.
    return np.random.RandomState(np.random.PCG64(int(digest(key), 16)))


def draw_seed(rng: np.random.RandomState) -> int:
    return int(rng.randint(2**31 - 1))


def shuffled(names: dict[int, str], seed: int) -> list[int]:
    """The keys of `names`, in a random order that depends only on the seed and the names."""
    return sorted(names, key=lambda number: digest((seed, names[number])))
