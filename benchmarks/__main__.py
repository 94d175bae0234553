"""Times mnorm beside its peers, on the same network, data and threads, and prints a Markdown table."""

import argparse
import os
from collections import defaultdict
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import commands
from benchmarks.measuring import Machine, Sample, describe, measure
from benchmarks.work import GROUPS, Comparison

COUNTS = {"operations": "Eager operations", "kernels": "Calls of compiled and library kernels"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="A folder above miniImageNet, Omniglot and PACS.")
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *COUNTS, "commands"], help="By default, most.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="Fresh processes for each contestant, taken in turn.")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1.")

    # These compile ResNet-18, which takes minutes.
    compiled = ["kernels", "replay"] if options.device == "cpu" else []
    options.only = options.only or [name for name in (*GROUPS, *COUNTS, "commands") if name not in compiled]

    print("| Comparison | Time, ms | Ratio (range over rounds) | Peak memory, MB |")
    print("| --- " * 4 + "|")
    waits = []
    with TemporaryDirectory() as scratch:
        machine = Machine(options.data.absolute(), Path(scratch), options.device, options.threads)
        for group in options.only:
            waits += _compare(GROUPS.get(group, []), machine, options.rounds)
    if waits:
        print(f"\nmnorm's longest wait for data: {max(waits):.1%} of a step.")
    for name in COUNTS.keys() & options.only:
        count = resolve_name(f"benchmarks.networks:resnet_{name}")
        print(f"{COUNTS[name]} in ResNet-18's forward and backward: {count(True):,}. With BatchNorm2d: {count(False)}.")
    if "commands" in options.only:
        print("", *commands.table(), "", sep="\n")
    print(describe(machine))


def _compare(comparisons: list[Comparison], machine: Machine, rounds: int) -> list[float]:
    """Prints their rows. Returns the share of each of mnorm's trainings that was spent waiting for data."""
    contestants = {repr(side): side for row in comparisons for side in (row.measured, row.reference)}
    samples: dict[str, list[Sample]] = defaultdict(list)
    for _ in range(rounds):
        for name, contestant in contestants.items():
            samples[name].append(measure(contestant, machine))
    for row in comparisons:
        print(_row(row, samples[repr(row.measured)], samples[repr(row.reference)]), flush=True)
    return [
        _waiting_share(timings) for name, timings in samples.items() if contestants[name].function == "ours:training"
    ]


def _row(comparison: Comparison, measured: list[Sample], reference: list[Sample]) -> str:
    sides = (measured, reference)
    # The best round, since other work on a machine only ever adds time.
    times = [1000 * min(median(sample.seconds) for sample in side) for side in sides]
    peaks = [median(sample.peak_bytes for sample in side) / 1e6 for side in sides]
    by_round = [median(ours.seconds) / median(theirs.seconds) for ours, theirs in zip(*sides, strict=True)]
    cells = (
        comparison.title,
        f"{times[0]:,.0f} / {times[1]:,.0f}",
        f"{times[0] / times[1]:.2f} ({min(by_round):.2f} to {max(by_round):.2f})",
        f"{peaks[0]:,.0f} / {peaks[1]:,.0f}",
    )
    return f"| {' | '.join(cells)} |"


def _waiting_share(rounds: list[Sample]) -> float:
    return sum(sum(sample.waiting) for sample in rounds) / sum(sum(sample.seconds) for sample in rounds)


if __name__ == "__main__":
    main()
