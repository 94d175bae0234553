"""Measures the classifier that needs no training, over draws of 5 examples a class: python -m benchmarks.photos"""

import argparse
import random
import time
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from data_modules.storage.decoding import Preprocessing
from mnorm.analysis.intervals import student_interval
from mnorm.inference import nearest_mean
from mnorm.inference.files import ImageReader

SHOTS, DRAWS = 5, 200
SCALES = (5, 10, 15, 20, 30, 40, 60)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photos", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="Each holds <class>/<image>.")
    parser.add_argument("--pretrained", default=nearest_mean.DEFAULT_WEIGHTS)
    parser.add_argument("--image_size", type=int, default=nearest_mean.DEFAULT_IMAGE_SIZE)
    parser.add_argument("--per_class", type=int, default=20, help="Images of each class, from which all draws come.")
    options = parser.parse_args()
    model = nearest_mean.NearestMean(options.pretrained, options.image_size)
    print("| Images | Accuracy | Leave-one-out | Best scale | Wrong labels found | Right ones doubted | ms an image |")
    print("| --- " * 7 + "|")
    for folder in options.folders:
        examples = ImageReader(Preprocessing(options.image_size), {}).examples(folder, trained=False)
        classes = [torch.where(examples.labels == label)[0].tolist() for label in range(len(examples.classes))]
        chosen = [random.Random(0).sample(of_class, options.per_class) for of_class in classes]
        started = time.process_time()
        features = torch.stack([model.features(examples.images[of_class]) for of_class in chosen])
        milliseconds = 1000 * (time.process_time() - started) / features.shape[:2].numel()
        print(f"| {folder} | {' | '.join(_figures(features))} | {milliseconds:.0f} |", flush=True)


def _figures(features: Tensor) -> list[str]:
    """(classes, images, D) -> the table's cells. In each draw, all images that are not examples are classified."""
    classes, images, _ = features.shape
    labels, truths = (torch.arange(classes).repeat_interleave(count) for count in (SHOTS, images - SHOTS))
    generator, units, rows = torch.Generator().manual_seed(0), torch.arange(len(labels)), []
    for draw in range(DRAWS):
        shuffled = torch.stack([of_class[torch.randperm(images, generator=generator)] for of_class in features])
        examples, queries = shuffled[:, :SHOTS].flatten(0, 1), shuffled[:, SHOTS:].flatten(0, 1)
        cosines = queries @ normalize(nearest_mean.class_sums(examples, labels)).T
        estimate = (nearest_mean.leave_one_out(examples, labels, units).argmax(1) == labels).float().mean()

        planted, spoiled = draw % len(labels), labels.clone()
        spoiled[planted] = (labels[planted] + 1 + draw % (classes - 1)) % classes
        best, guesses = nearest_mean.leave_one_out(examples, spoiled, units).max(1)
        doubted = ((guesses != spoiled) & (best >= nearest_mean.DOUBTFUL)).float()
        checks = (estimate, doubted[planted], (doubted.sum() - doubted[planted]) / (len(labels) - 1))
        losses = (cross_entropy(scale * cosines, truths) for scale in SCALES)
        rows.append([float(value) for value in ((cosines.argmax(1) == truths).float().mean(), *checks, *losses)])
    accuracies, *others = zip(*rows, strict=True)
    estimated, found, false_alarms, *mean_losses = map(fmean, others)
    accuracy = student_interval(accuracies)
    return [
        f"{accuracy.mean:.1%} ± {accuracy.ci95:.1%}",
        f"{estimated:.1%}",
        str(SCALES[mean_losses.index(min(mean_losses))]),
        f"{found:.0%}",
        f"{false_alarms:.1%}",
    ]


if __name__ == "__main__":
    main()
