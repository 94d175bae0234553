"""Random generators that are seeded by a key, so that no generator state has to be saved or shared."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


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


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Restores the global generators afterwards, so that a user's data code cannot shift the model's draws."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Inside, Python, NumPy and torch on the CPU draw from `seed`."""
    with preserved_generators():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
