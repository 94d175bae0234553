"""Seeds the global random number generators for a block of code, and restores the caller's afterwards."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning import seed_everything
from pytorch_lightning.utilities.seed import isolate_rng


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}  # Lightning sets these
    try:
        with isolate_rng(include_cuda=False):
            seed_everything(seed, workers=True, verbose=False)
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
