"""Learning-rate schedules, as pure functions of the step, so that they resume and extend without state."""

import math
from typing import Literal

Schedule = Literal["constant", "halving", "one_cycle"]
SCHEDULES = ("constant", "halving", "one_cycle")

WARMUP_SHARE = 0.1
START, END = 1 / 25, 1 / 250_000  # one cycle's first and last rate, as shares of the peak: torch's defaults


def rate_factor(step: int, schedule: Schedule, max_steps: int, halve_every: int) -> float:
    """The share of the peak rate for the update after `step` finished ones."""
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
