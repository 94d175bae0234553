"""Which domain each example of a batch is from, and averages within those domains."""

from typing import Any

import torch
import torch.distributed
from torch import Tensor

from mnorm.norms.moments import Moments


class Domains:
    """The domain labels of one batch.

    Args:
        ids: (B,) each example's domain, from 0 to `count` - 1.
        count: The number of domains.
        meta_target: The domain that plays the unseen one in this step, if any.
        across_ranks: Whether the batch is one DDP rank's part of a larger one. Averages then cover all ranks.
    """

    def __init__(
        self, ids: Tensor, count: int, meta_target: int | Tensor | None = None, across_ranks: bool = False
    ) -> None:
        self.ids = ids
        self.count = count
        self.meta_target = meta_target
        self.ranks = torch.distributed.get_world_size() if across_ranks else 1
        self.sizes = self._totals(torch.ones_like(ids, dtype=torch.float32))

        # An example gets a KL term if its domain has another example and is not the meta-target.
        gets_kl = self.sizes >= 2
        if meta_target is not None:
            is_lone_source = (self.sizes > 0).sum() == 1
            gets_kl = gets_kl & (is_lone_source | (torch.arange(count, device=ids.device) != meta_target))
        self.examples_with_kl = (self.sizes * gets_kl).sum()
        # DDP averages over ranks, which turns each rank's scaled share into the mean over the whole batch.
        self._kl_divisor = torch.where(gets_kl[ids], self.examples_with_kl / self.ranks, torch.inf)

    @classmethod
    def one(cls, size: int, device: torch.device) -> "Domains":
        """A batch whose examples are all of one domain."""
        return cls(torch.zeros(size, dtype=torch.long, device=device), count=1)

    def _own_totals(self, values: Tensor) -> Tensor:
        """(B, ...) -> (domains, ...), on this rank alone."""
        return values.new_zeros(self.count, *values.shape[1:]).index_add(0, self.ids, values)

    def _totals(self, values: Tensor) -> Tensor:
        """(B, ...) -> (domains, ...), keeping gradients across ranks."""
        totals = self._own_totals(values)
        return _SumOverRanks.apply(totals) if self.ranks > 1 else totals

    def mean_of_rest(self, values: Tensor) -> Tensor:
        """(B, C, H, W) -> the same: for each example, the mean over the others of its domain.

        An example that is alone in its domain gets its own value back.
        """
        # Not the total less the example's own value: beside a far larger one, the others' variances would round to 0.
        rows, others = values.flatten(1), self.sizes[self.ids][:, None] - 1
        itself = torch.eye(len(self.ids), dtype=torch.bool, device=self.ids.device)
        is_of_rest = torch.where(itself, others == 0, self.ids[:, None] == self.ids)  # (B, B)
        with torch.autocast(values.device.type, enabled=False):
            rest = is_of_rest.to(values.dtype) @ rows
        if self.ranks > 1:
            by_rank, rank = joined_over_ranks(self._own_totals(rows)[None]), torch.distributed.get_rank()
            rest = rest + (by_rank[:rank].sum(0) + by_rank[rank + 1 :].sum(0))[self.ids]
        return (rest / others.clamp(min=1)).view(values.shape)

    def means(self, values: Tensor) -> Tensor:
        """(B, ...) -> (domains, ...): the mean over each domain's examples, or zero if it has none."""
        return self._totals(values) / self.sizes.clamp(min=1).view(-1, *[1] * (values.ndim - 1))

    def mean_of_meta_target(self, values: Tensor) -> Tensor:
        """(B, C, H, W) -> (1, C, H, W)."""
        if self.meta_target is None:
            raise ValueError("kl_target='meta_target' needs the meta_target argument of domains().")
        # By a mask, since to index with a tensor of one number would read it from the device.
        is_meta_target = torch.arange(self.count, device=values.device) == self.meta_target
        return (self.means(values) * is_meta_target.view(-1, 1, 1, 1)).sum(0, keepdim=True)

    def over_ranks(self, local: Moments) -> Moments:
        """The moments of this rank's part of the batch -> those of the whole batch, keeping gradients."""
        share = len(self.ids) / self.sizes.sum().to(local.mean.dtype)
        mean = _SumOverRanks.apply(share * local.mean)
        return Moments(mean, _SumOverRanks.apply(share * (local.var + (local.mean - mean).square())))

    def are_all_alone(self) -> bool:
        """Whether no domain has two examples. It reads from the device only if the batch is small enough for that."""
        return len(self.ids) <= self.count // self.ranks and bool((self.sizes < 2).all())

    def moments_of(self, instance: Moments, origin: Tensor, meta_target: bool) -> Moments:
        """Instance moments, (B, C, 1, 1) -> those of the rest of each example's domain, or of the meta-target.

        Args:
            origin: (1, C, 1, 1), near the means, so that their squares lose no precision.
        """
        average = self.mean_of_meta_target if meta_target else self.mean_of_rest
        offset = instance.mean - origin
        mean_offset, mean_square = average(torch.cat([offset, instance.var.addcmul(offset, offset)], 1)).chunk(2, 1)
        return Moments(origin + mean_offset, mean_square.addcmul(mean_offset, mean_offset, value=-1).clamp(min=0))

    def mean_kl(self, kl: Tensor) -> Tensor:
        """(B, C, H, W) -> (C,): the mean over positions, and over the examples that get a KL term."""
        return (kl.mean((2, 3)) / self._kl_divisor[:, None]).sum(0)


def joined_over_ranks(share: Tensor) -> Tensor:
    """(B, ...) on each rank -> (ranks × B, ...) on all, keeping gradients. Without DDP it is `share` itself."""
    if not torch.distributed.is_initialized():
        return share
    parts = [torch.zeros_like(share)] * torch.distributed.get_world_size()
    parts[torch.distributed.get_rank()] = share
    return _SumOverRanks.apply(torch.cat(parts))


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce with a gradient. torch's public one is deprecated, and does not compile."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)
