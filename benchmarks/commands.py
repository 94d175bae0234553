"""Each command and its Python twin, on a small input and on one ten times larger. The images are synthetic.

A command is timed from outside, with its imports. Its twin is timed in a process that has imported all that it needs.
"""

import os
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

SIZES = (1, 10)
IMAGES_IN_A_CLASS, STEPS = 20, 3  # at the small size: 120 images of 3 sites and 2 classes
FIT = "--model.norm frozen --data.root images --data.target c --data.image_size 64 --trainer.enable_progress_bar false"
BEST = "command/run/checkpoints/best.ckpt"
SWEEP = """
config: generated_fewshot.yaml
data: {classes: 25, images_per_class: 15, val_episodes: 1, test_episodes: 2}
trainer: {max_steps: 1}
grid: {seed_everything: [0]}
"""


class Work(NamedTuple):
    """`command` writes into the folder command, and `twin` into python."""

    grows: str
    command: str
    twin: Callable[[], object] | None


def _work(size: int) -> dict[str, Work]:
    import mnorm

    fit, seeds = f"{FIT} --trainer.max_steps {STEPS * size}", str(list(range(size))).replace(" ", "")

    def adapt() -> None:
        mnorm.adapt(BEST, "images/c").save_report("python/site.html")

    return {
        "--help": Work("", "--help", None),
        "data": Work("images", f"data --config folder_sites {FIT}", None),
        "fit": Work(
            "images and steps",
            f"fit --config folder_sites {fit} --run_dir command/run",
            lambda: mnorm.fit("folder_sites", flags=fit.split(), run_dir="python/run"),
        ),
        "test": Work("images", f"test --ckpt_path {BEST}", lambda: mnorm.evaluate(BEST)),
        "predict": Work(
            "images",
            f"predict --ckpt_path {BEST} --output command/labels.csv images",
            lambda: mnorm.Classifier(BEST).predict("images"),
        ),
        "adapt": Work("images", f"adapt {BEST} --site images/c --output command/adapted", adapt),
        "export": Work(
            "",
            f"export --ckpt_path {BEST} --output command/model.onnx",
            lambda: mnorm.Classifier(BEST).export("python/model.onnx"),
        ),
        "sweep": Work(
            "runs",
            f"sweep tiny.yaml --seed_everything {seeds} --sweep_dir command/sweep",
            lambda: mnorm.sweep("tiny.yaml", flags=["--seed_everything", seeds], sweep_dir="python/sweep"),
        ),
        "report": Work("runs", "report command/sweep", lambda: mnorm.report("command/sweep")),
    }


def table() -> Iterator[str]:
    import mnorm

    for name in mnorm.__all__:
        getattr(mnorm, name)
    small, large = map(_seconds, SIZES)
    yield "| Seconds | Command | Ten times larger | Python | Ten times larger | What is larger |"
    yield "| --- " * 6 + "|"
    for name, work in _work(1).items():
        pairs = zip(small[name], large.get(name, (None, None)), strict=True)
        cells = ["" if seconds is None else f"{seconds:.1f}" for pair in pairs for seconds in pair]
        yield f"| `{name}` | {' | '.join(cells)} | {work.grows} |"


def _seconds(size: int) -> dict[str, tuple[float, float | None]]:
    seconds = {}
    with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(sys.stderr):
        os.environ["MNORM_CACHE_DIR"] = str(Path("cache").absolute())
        _write_inputs(IMAGES_IN_A_CLASS * size)
        for name, work in _work(size).items():
            if size == SIZES[0] or work.grows:
                command = [sys.executable, "-m", "mnorm", *work.command.split()]
                seconds[name] = _once(subprocess.run, command, capture_output=True, check=True), _once(work.twin)
    return seconds


def _once(function: Callable[..., object] | None, *args: Any, **kwargs: Any) -> Any:
    return None if function is None else timeit.timeit(lambda: function(*args, **kwargs), number=1)


def _write_inputs(images_in_a_class: int) -> None:
    Path("tiny.yaml").write_text(SWEEP)
    rng = np.random.default_rng(0)
    for site, label in product(range(3), range(2)):
        (folder := Path("images", "abc"[site], "xy"[label])).mkdir(parents=True)
        for number in range(images_in_a_class):
            pixels = rng.integers(0, 150, (4 + 4 * label, 6, 3)) + 50 * site
            Image.fromarray(pixels.astype(np.uint8)).resize((224, 224)).save(folder / f"{number}.jpg")
