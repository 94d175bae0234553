"""Whole commands, timed from outside."""

import subprocess
import sys
import timeit
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

TINY_SWEEP = """
config: generated_fewshot.yaml
data: {classes: 25, images_per_class: 15, val_episodes: 1, test_episodes: 2}
trainer: {max_steps: 1}
grid: {seed_everything: [0]}
"""


def help_seconds() -> float:
    return median(_seconds("--help") for _ in range(5))


def demo_seconds() -> float:
    return _seconds("fit --config generated_fewshot.yaml --data.cache_dir cache")


def seconds_per_cell() -> float:
    """What each further cell adds to a sweep, when its run is one step and three episodes."""
    one, six = (_seconds(f"sweep tiny.yaml --seed_everything {seeds}") for seeds in ("0", "[0,1,2,3,4,5]"))
    return (six - one) / 5


def _seconds(arguments: str) -> float:
    command = [sys.executable, "-m", "mnorm", *arguments.split()]
    with TemporaryDirectory() as folder:
        Path(folder, "tiny.yaml").write_text(TINY_SWEEP)
        return timeit.timeit(lambda: subprocess.run(command, cwd=folder, capture_output=True, check=True), number=1)
