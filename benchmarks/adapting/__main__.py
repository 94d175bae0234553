"""Scores `mnorm.adapt` and its baselines on each pair of a network and a site: python -m benchmarks.adapting

Each row goes into the table as it is measured, and rows that the table already has are skipped.
"""

import argparse
import csv
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from benchmarks.adapting.baselines import adabn, tent
from benchmarks.adapting.images import IMAGENET, Images, site_folder
from benchmarks.adapting.networks import HELD_OUT, NETWORKS, Network, standardized
from mnorm.adaptation.adapting import MOST_SOURCE_IMAGES, adapt_model, summarize_source
from mnorm.adaptation.outputs import run
from mnorm.analysis.classes import balanced_accuracy
from mnorm.runs.process import tune_allocator

COLUMNS = ("network", "site", "chose_defaults", "method", "given", "before", "after", "verdict", "shift")
SITE_IMAGES, TEST_IMAGES = 32, 150
ADABN_SHARES = (0.25, 0.5, 1.0)
TENT_RATE, TENT_SHARE = 1e-3, 0.5
Method = Callable[[Tensor], tuple[nn.Module, str, float]]  # site images -> the model, its verdict and the shift


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapting", description=__doc__)
    folders = "white_cells, aerial, PACS, office31 and imagenet"
    parser.add_argument("--data", type=Path, default="data", help=f"The folder that holds {folders}.")
    parser.add_argument("--models", type=Path, default="lightning_logs/adapting", help="Keeps the trained networks.")
    parser.add_argument("--table", type=Path, default="results/adapting.csv")
    parser.add_argument("--only", default="", help="Measure only the methods whose name starts with this.")
    options = parser.parse_args()
    tune_allocator()

    if not options.table.exists():
        options.table.write_text(",".join(COLUMNS) + "\n")
    with options.table.open("r+", newline="") as file:
        done = {(row["network"], row["site"], row["method"], row["given"]) for row in csv.DictReader(file)}
        for network in NETWORKS:
            for row in _rows(network, options, done):
                csv.writer(file, lineterminator="\n").writerow(row)
                file.flush()
                print(*row, sep=" | ", flush=True)


def _rows(network: Network, options: argparse.Namespace, done: set[tuple[str, str, str, str]]) -> Iterator[list[Any]]:
    model = network.model(options.data, options.models).to(memory_format=torch.channels_last)
    source = network.images(options.data)
    methods = _methods(model, standardized(source.pixels[HELD_OUT:][:MOST_SOURCE_IMAGES], model))

    @cache
    def score(candidate: nn.Module, site: str) -> float:
        test = _split(network.images(options.data, site))[1]
        labels = run(candidate, standardized(test.pixels, model), head=None).labels
        return round(100 * balanced_accuracy(test.labels.numpy(), (labels == test.labels).numpy()), 2)

    for site in network.sites:
        for given, pixels in _samples(network, site, options.data).items():
            for name, method in methods.items():
                is_wanted = name.startswith(options.only) and (given == "32" or name.startswith("mnorm"))
                if is_wanted and (network.name, site, name, given) not in done:
                    adapted, verdict, shift = method(standardized(pixels, model))
                    before, after = score(model, site), score(adapted, site)
                    yield [network.name, site, network.chose_defaults, name, given, before, after, verdict, shift]


def _methods(model: nn.Module, source_images: Tensor) -> dict[str, Method]:
    summary = cache(lambda: summarize_source(model, source_images))

    def ours(site: Tensor, with_source: bool) -> tuple[nn.Module, str, float]:
        adaptation = adapt_model(model, site, summary() if with_source else None)
        chosen = adaptation.model if adaptation.verdict.is_adapted else model  # whose score is known
        return chosen, adaptation.verdict.name, round(adaptation.shift, 3)

    def baseline(adapt: Callable[..., nn.Module], **settings: float) -> Method:
        return lambda site: (adapt(model, site, **settings), "", torch.nan)

    methods: dict[str, Method] = {"mnorm": partial(ours, with_source=True)}
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        methods["mnorm without source"] = partial(ours, with_source=False)
        methods |= {f"AdaBN {share}": baseline(adabn, share=share) for share in ADABN_SHARES}
    return methods | {f"Tent {TENT_RATE}": baseline(tent, lr=TENT_RATE, share=TENT_SHARE)}


def _samples(network: Network, site: str, data: Path) -> dict[str, Tensor]:
    """What the methods are given in place of the site's images, by its name in the table."""
    images = network.images(data, site)
    pool = _split(images)[0]
    samples = {"32": pool.pixels[:SITE_IMAGES], "4": pool.pixels[:4]}
    if network.source != IMAGENET:  # whose sample has one image of each class
        samples["one class"] = pool.pixels[pool.labels == pool.labels.bincount().argmax()][:16]
    if site == network.sites[0]:
        samples["source"] = network.images(data).pixels[:SITE_IMAGES]
        other = data / ("aerial/aid" if network.source.startswith("white_cells") else "white_cells/barcelona")
        samples["something else"] = interpolate(site_folder(other, other, 112).pixels[:SITE_IMAGES], network.size)
    return samples


def _split(images: Images) -> tuple[Images, Images]:
    """The images to draw samples from, and those to score. The second have classes as even as the site allows."""
    labels = images.labels[SITE_IMAGES:]
    rank_in_class = torch.stack([(labels[:place] == label).sum() for place, label in enumerate(labels)])
    is_scored = torch.zeros(len(images.labels), dtype=torch.bool)
    is_scored[SITE_IMAGES + rank_in_class.argsort(stable=True)[:TEST_IMAGES]] = True
    return images.take(~is_scored), images.take(is_scored)


if __name__ == "__main__":
    main()
