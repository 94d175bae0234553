"""Seeds dropout and sampling by the episode or batch, so that they depend on neither the rank nor earlier steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's random generators for this block, and restores them afterwards."""
    on_gpu = device.type in ("cuda", "mps")
    with torch.random.fork_rng([device], device_type=device.type) if on_gpu else torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
