"""Which weights learn at which rate, and how the rates change."""

import math
from typing import Any, Literal

from torch import nn

from mnorm.norms import Norm
from mnorm.norms.hypernetwork import Hypernetwork

Schedule = Literal["constant", "halving", "one_cycle"]
SCHEDULES = ("constant", "halving", "one_cycle")

WARMUP_SHARE = 0.1
START, END = 1 / 25, 1 / 250_000  # one cycle's first and last rate, as shares of the peak: torch's defaults


def parameter_groups(
    model: nn.Module, backbone: nn.Module, rates: dict[str, float], weight_decay: float
) -> list[dict[str, Any]]:
    """The trainable weights as `backbone`, `head` and `hypernetworks`. Biases and the norms' own do not decay."""
    in_backbone = set(backbone.parameters())
    in_hypernetworks = {p for m in model.modules() if isinstance(m, Hypernetwork) for p in m.parameters()}
    in_norms = {p for m in model.modules() if isinstance(m, Norm) for p in m.parameters(recurse=False)}
    groups: dict[str, dict[str, Any]] = {}
    for parameter in (p for p in model.parameters() if p.requires_grad):
        part = "hypernetworks" if parameter in in_hypernetworks else "backbone" if parameter in in_backbone else "head"
        decay = weight_decay if parameter.ndim > 1 and parameter not in in_norms else 0.0
        name = f"{part}_decayed" if decay else part
        group = groups.setdefault(name, {"name": name, "params": [], "lr": rates[part], "weight_decay": decay})
        group["params"].append(parameter)
    return list(groups.values())


def rate_factor(step: int, schedule: Schedule, max_steps: int, halve_every: int) -> float:
    """The share of the peak rate for the update after `step` finished ones. It has no state to resume."""
    if schedule == "halving":
        return 0.5 ** (step // halve_every)
    if schedule == "one_cycle":
        peak = max(WARMUP_SHARE * max_steps - 1, 0)
        if step < peak:
            return _cosine(START, 1, step / peak)
        return _cosine(1, END, min((step - peak) / max(max_steps - 1 - peak, 1), 1))
    return 1.0


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
