"""The time and memory of `mnorm.adapt` for a ResNet-18, from files: python -m benchmarks.adapting.speed LABS

LABS is the folder of the white cells. Each size of the source runs in a new process, which has its own peak memory.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
from torchvision.transforms import v2

import mnorm
from benchmarks.adapting.networks import NETWORKS

SOURCE_SIZES = (256, 2000)
SITE_IMAGES, ROUNDS = 32, 5


def measure(labs: Path, models: Path, source_size: int) -> str:
    model = NETWORKS[0].model(labs.parent, models)
    standardize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    transform = v2.Compose([v2.Resize((112, 112)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), standardize])
    source, site = _spread_over(labs / "barcelona", source_size), _spread_over(labs / "jiangxi", SITE_IMAGES)
    adapt, seconds = mnorm.adapt, []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        adapt(model, site, source, transform=transform)
        seconds.append(time.perf_counter() - started)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{len(source)} source images: first {seconds[0]:.2f} s, median {median(seconds):.2f} s, {megabytes:.0f} MB"


def _spread_over(folder: Path, count: int) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [files[number * len(files) // count] for number in range(count)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapting.speed", description=__doc__)
    parser.add_argument("labs", type=Path)
    parser.add_argument("--models", type=Path, default="lightning_logs/adapting", help="Keeps the trained network.")
    options = parser.parse_args()
    for size in SOURCE_SIZES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, options.labs, options.models, size).result())
