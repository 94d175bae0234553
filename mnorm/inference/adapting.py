"""`mnorm.adapt`: joins `mnorm.adaptation` to the user's models and files."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_modules.datasets.splits import find_name
from data_modules.errors import truncated_list
from mnorm.adaptation.adapting import MOST_SITE_IMAGES, MOST_SOURCE_IMAGES, adapt_model, measuring
from mnorm.adaptation.labelling import Labelling, StratifiedAccuracy, choose_to_label, use_labels
from mnorm.algorithms import Algorithm, EpisodicAlgorithm
from mnorm.algorithms.new_sites import adapt_algorithm
from mnorm.analysis.classes import Calibration
from mnorm.analysis.intervals import Estimate, wilson_interval
from mnorm.config.plugins import Plugins
from mnorm.errors import ConfigError
from mnorm.inference.files import ImageReader, path_in_table
from mnorm.inference.models import TrainedModel, load_model, of_module
from mnorm.inference.samples import Sample, Sampler, is_path
from mnorm.text import as_csv
from mnorm.writing import check_output, write_output

MOST_LABELLED_IMAGES = 512
REPORT_MARK = b'<meta name="generator" content="mnorm adapt">'
TO_LABEL_HEADER = ("path", "label")


def adapt(
    model: nn.Module | str | Path,
    site: Any,
    source: Any = None,
    *,
    labelled: Any = None,
    transform: Callable[[Any], Any] | None = None,
    classes: Sequence[str] | None = None,
    data: Mapping[str, Any] | None = None,
    trust: str | Iterable[str] = (),
) -> "Adapted":
    """Adapts a trained classifier to a new site, from a few unlabelled images. The given model is never changed.

    Images are batches as the model takes them, a Dataset or a DataLoader, or else images, files and folders, which
    get the `transform`. Of many, a sample is drawn.

    Args:
        model: Any classifier with batch norm, LayerNorm or GroupNorm. Or a checkpoint of mnorm, or a name or folder
            of timm's.
        site: Unlabelled images of the new site. About 32 are enough.
        source: Images like those that the model was trained on, without labels. A checkpoint of mnorm needs none, and
            a network of batch norms can do without.
        labelled: Labelled images of the site, best those of `to_label`: a table of path and label, class folders, or
            a pair of images and labels. They choose between the models, move the head and measure the accuracy.
        transform: From a PIL image to a tensor, as in the model's validation. A model of timm's brings its own.
        classes: The names of the model's outputs, in their order.
        data: How files are read, as for `Classifier`.
        trust: The modules from which a checkpoint may import its plug-ins.

    Example:
        >>> result = adapt(model, "new_lab", source="old_lab", transform=transform)
        >>> result.model, result.is_adapted, result.verdict
    """
    if isinstance(model, nn.Module):
        trained = of_module(model, transform)
    elif is_path(model):
        trained = load_model(model, Plugins(trust))
    else:
        raise ConfigError(f"The model is a {type(model).__name__}. Give an nn.Module, a checkpoint or a timm name.")
    if transform is not None and trained.as_input is not None:
        raise ConfigError(f"{trained.name} has its own preprocessing. Leave out transform=.")
    reader = ImageReader(trained.preprocessing, data or {}, trained.is_literal)
    return Adapted(trained.with_classes(classes), reader, site, source, labelled)


class Adapted:
    """What `mnorm.adapt` returns. Printing it gives the verdict.

    Attributes:
        model: The model to use at the site, in evaluation mode. It is a copy of the original, of the same class and
            with the same keys, so it runs, saves and exports as the original does.
        is_adapted: False where leaving the model alone is the better bet. Unless labels have moved its head, `model`
            then gives the original's outputs.
        verdict: What was done and why, in a sentence.
        shift: How far the site is from the source: about 0 for images like the source's, and 2 or more for very
            different ones. NaN if the images allow no measurement.
        classes: The names of the model's outputs.
        to_label: The 20 site images that are most worth labelling: their paths, or else their positions in `site`.
        accuracy: Given labels, the accuracy to expect at the site, as `.mean`, with its 95% `.interval`.
        original_accuracy: The same for the original model.
    """

    def __init__(
        self, trained: TrainedModel, reader: ImageReader, site: Any, source: Any = None, labelled: Any = None
    ) -> None:
        if isinstance(trained.network, EpisodicAlgorithm):
            raise ConfigError("This is a few-shot model, which adapts to labelled examples. Give those as --support.")
        sampler, self._trained = Sampler(trained, reader), trained
        self._site_name = Path(site).expanduser().resolve().name if is_path(site) else None
        self.date = date.today()
        self.site_sample = sampler.unlabelled(site, MOST_SITE_IMAGES, sets_scale=True)
        self.source_sample = None if source is None else sampler.unlabelled(source, MOST_SOURCE_IMAGES)

        adapt_to_site = adapt_algorithm if isinstance(trained.network, Algorithm) else adapt_model
        source_images = None if self.source_sample is None else self.source_sample.images
        self.adaptation = adapt_to_site(trained.network, self.site_sample.images, source_images)
        self.classes = class_names_for(trained, self.adaptation.before.logits.shape[1], self.source_sample)
        self.to_label = [self.site_sample.names[position] for position in choose_to_label(self.adaptation)]
        self.model: Any = self.adaptation.model
        self.calibration = self._calibration()

        self.accuracy: Estimate | None = None
        self.original_accuracy: Estimate | None = None
        if labelled is not None:
            self._use_labels(sampler.labelled(labelled, MOST_LABELLED_IMAGES))
        self.is_adapted, self.verdict = self.adaptation.verdict.is_adapted, str(self.adaptation.verdict)
        self.shift = self.adaptation.shift

    @measuring()
    def _calibration(self) -> Calibration | None:
        """A checkpoint's own. For another model, the images at hand show what is usual for each predicted class."""
        if isinstance(self._trained.network, Algorithm):
            return self._trained.network.calibration
        usual = self.adaptation.on_source or self.adaptation.outputs
        return Calibration.of_features(usual.features, usual.labels, len(self.classes))

    @measuring()
    def _use_labels(self, sample: Sample) -> None:
        labels = label_numbers(sample.labels, self.classes)
        for seen in self._trained.seen:
            if (is_seen := seen.has(self._trained.pixels_of(sample.images.cpu()))).any():
                names = truncated_list(compress(sample.names, is_seen), 3)
                raise ConfigError(
                    f"This model learned from {is_seen.sum():,} of the labelled images, or from other versions of "
                    f"them, so its accuracy on them would be too high: {names}. Take these out."
                )
        temperature = 1 if self.calibration is None else self.calibration.temperature
        labelling: Labelling = use_labels(self.adaptation, sample.images, labels, temperature)
        self.adaptation, self.model = labelling.adaptation, labelling.model
        groups = sample.groups or [""] * len(labels)
        self.accuracy = _estimate(labelling.expected, groups)
        self.original_accuracy = _estimate(labelling.original, groups)
        if self.calibration is not None:
            self.calibration = self.calibration.with_examples(labelling.examples.features, labels)

    @property
    def has_adjusted_head(self) -> bool:
        """Labels change the last linear layer, if there is one and they are of several classes."""
        if self.adaptation.head is None:
            return False
        before = self.adaptation.model.get_submodule(self.adaptation.head)
        after = self.model.get_submodule(self.adaptation.head)
        return not after.weight.equal(before.weight)

    @property
    def images_used(self) -> int:
        """How many of the site's images the model was adapted to."""
        return int((~self.adaptation.is_blank).sum()) if self.is_adapted else 0

    def description(self) -> dict[str, Any]:
        """What an exported file says of its site."""
        return {"site": self._site_name, "site_images": self.images_used, "is_adapted": self.is_adapted}

    def __str__(self) -> str:
        lines = [self.verdict]
        if self.has_adjusted_head:
            lines.append("Its last layer was then adjusted to the labels.")
        if self.accuracy is not None and self.original_accuracy is not None:
            lines.append(
                f"From {self.accuracy.n} labelled images, expect an accuracy of {_in_percent(self.accuracy)}. "
                f"The original model scores {_in_percent(self.original_accuracy)}."
            )
        return "\n".join(lines)

    __repr__ = __str__

    def save_report(self, path: str | Path) -> None:
        """Writes one HTML page, with its pictures inside, that says what was done and what it changed."""
        from mnorm.reports.site_page import site_page

        path = Path(path).expanduser()
        check_report_path(path)
        page = site_page(self, self._trained.name, self._site_name, self._trained.black_and_white())
        write_output(path, page.encode(errors="backslashreplace"))

    def save_to_label(self, path: str | Path) -> None:
        """Writes `to_label` as a table with an empty column of labels. Filled in, it can be given as `labelled`."""
        path = Path(path).expanduser()
        if not all(isinstance(name, Path) for name in self.to_label):
            raise ConfigError("The site's images are no files, so a table cannot name them. Use `to_label` itself.")
        check_to_label_path(path)
        rows = [(path_in_table(Path(str(image)), path), "") for image in sorted(self.to_label)]
        write_output(path, as_csv(TO_LABEL_HEADER, rows).encode(errors="surrogateescape"))


def check_report_path(path: Path) -> None:
    check_output(path, lambda content: REPORT_MARK in content)


def check_to_label_path(path: Path, inputs: Iterable[object] = ()) -> None:
    check_output(path, lambda content: content.startswith(",".join(TO_LABEL_HEADER).encode()), inputs)


def class_names_for(trained: TrainedModel, count: int, source: Sample | None) -> list[str]:
    """A model without names takes those of the source's folders, sorted as torchvision's ImageFolder sorts them."""
    if trained.classes is None:
        return list(source.folders if source and len(source.folders) == count else map(str, range(count)))
    if len(trained.classes) != count:
        raise ConfigError(f"The model has {count} classes, and {len(trained.classes)} are named. Name each, in order.")
    return trained.classes


def label_numbers(labels: Sequence[Any], classes: list[str]) -> Tensor:
    """Each label's place among the classes. A label is a class's name, or else its number."""
    numbers = {}
    labels = [label.item() if hasattr(label, "item") else label for label in labels]
    for label in dict.fromkeys(labels):
        if label is None:
            raise ConfigError("Not all labelled images have a label. Give a table, class folders, or (images, labels).")
        numbers[label] = find_name(label, classes) if isinstance(label, str) else int(label)
    if unknown := [label for label, number in numbers.items() if number is None or not 0 <= number < len(classes)]:
        raise ConfigError(
            f"The model does not know the labels {truncated_list(unknown)}. Use the names of its classes: "
            f"{truncated_list(classes, 20)}."
        )
    return torch.tensor([numbers[label] for label in labels])


def _estimate(measured: StratifiedAccuracy, groups: Sequence[str]) -> Estimate:
    """The part of the site that no labelled image stands for may be all wrong, or all right."""
    count = len(groups)
    sizes = Counter(group or number for number, group in enumerate(groups)).values()
    effective_groups = count**2 / sum(size**2 for size in sizes)  # Kish's: the images of a patient count as one
    independent = min(measured.effective_images, effective_groups)
    interval = wilson_interval(measured.accuracy * independent, independent).interval
    assert interval is not None
    low, high = (measured.covered * end for end in interval)
    return Estimate(measured.accuracy, count, (low, min(high + 1 - measured.covered, 1.0)))


def _in_percent(estimate: Estimate) -> str:
    assert estimate.interval is not None
    return f"{estimate.mean:.0%} (95% interval: {estimate.interval[0]:.0%} to {estimate.interval[1]:.0%})"
