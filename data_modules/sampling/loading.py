"""Distributes numbered batches over ranks and loader workers. Their number does not change what is drawn."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Part(NamedTuple):
    """The items of one update that one rank takes in one forward pass."""

    step: int
    items: range  # numbered across the whole run


class TrainingStream(IterableDataset[Any]):
    """One rank's batches for the updates `steps`, each split into `ranks` × `passes` equal parts."""

    def __init__(
        self, draw: Callable[[Part], Any], steps: range, batch_size: int, rank: int, ranks: int, passes: int
    ) -> None:
        self.draw = draw
        self.steps = steps
        self.batch_size = batch_size
        self.rank = rank
        self.ranks = ranks
        self.passes = passes

    def __getstate__(self) -> bytes:
        """For a spawned worker. Unlike pickle, cloudpickle carries a transform that is a lambda or from a notebook."""
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        first, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        size = self.batch_size // (self.ranks * self.passes)
        # A DataLoader reads from its workers in turn, which puts their batches back in order.
        for position in range(self.steps.start * self.passes + first, self.steps.stop * self.passes, stride):
            start = (position * self.ranks + self.rank) * size
            yield self.draw(Part(position // self.passes, range(start, start + size)))


class EvaluationBatches(Dataset[Any]):
    """A fixed number of batches, each drawn from its number."""

    def __init__(self, draw: Callable[[int], Any], count: int) -> None:
        self.draw = draw
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        if not 0 <= number < self.count:
            raise IndexError(number)
        return self.draw(number)
