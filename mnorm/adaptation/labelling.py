"""Chooses the images that are most worth labelling, and makes the most of their labels.

The site's images fall into three strata: those whose label the correction changes, those of which a model is unsure,
and the rest. The first two are drawn more often, since they say more. Within a stratum every image has the same
chance, so weighting each stratum by its share of the site undoes the choice.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnorm.adaptation.adapting import Adaptation, measuring
from mnorm.adaptation.heads import head_change, move_head
from mnorm.adaptation.outputs import Outputs, private_copy, run
from mnorm.adaptation.verdict import Verdict

IMAGES_TO_LABEL = 20
CHANGED, UNSURE, SURE = range(3)
WORTH = np.array([3, 2, 1])  # of an image in each stratum
LEAST_OF_A_STRATUM = 3
UNSURE_BELOW = 0.8  # the probability of an image's likeliest class
MOST_FOLDS = 20


class StratifiedAccuracy(NamedTuple):
    """An accuracy at the site, from labelled images that were not drawn evenly.

    Attributes:
        accuracy: Over the strata that have labels.
        effective_images: How many evenly drawn images would be as precise (Kish).
        covered: The share of the site that those strata hold. Of the rest nothing is known.
    """

    accuracy: float
    effective_images: float
    covered: float


class Labelling(NamedTuple):
    """What the labels gave.

    Attributes:
        adaptation: With the better model chosen, and `model` is a copy of that with its head moved.
        expected: The accuracy of `model`. Each image was held out of the choice and the move that it scores.
        original: The accuracy of the original.
        examples: The answers of the chosen model on the labelled images, before its head was moved.
    """

    adaptation: Adaptation
    model: torch.nn.Module
    expected: StratifiedAccuracy
    original: StratifiedAccuracy
    examples: Outputs


def strata_of(before: Outputs, after: Outputs) -> np.ndarray:
    """(N,): each image's stratum."""
    confidence = torch.minimum(*(outputs.logits.softmax(1).amax(1) for outputs in (before, after)))
    by_confidence = np.where(confidence < UNSURE_BELOW, UNSURE, SURE)
    return np.where(before.labels != after.labels, CHANGED, by_confidence)


def choose_to_label(adaptation: Adaptation) -> list[int]:
    """The positions of up to `IMAGES_TO_LABEL` of the site's images."""
    strata = np.where(adaptation.is_blank, -1, strata_of(adaptation.before, adaptation.after))
    sizes = np.array([(strata == stratum).sum() for stratum in range(len(WORTH))])
    counts = np.minimum(sizes, LEAST_OF_A_STRATUM)
    while counts.sum() < min(IMAGES_TO_LABEL, sizes.sum()):
        need = np.where(counts < sizes, WORTH * sizes / (counts + 0.5), 0)  # as seats are dealt out to parties
        counts[need.argmax()] += 1

    rng, labels, chosen = np.random.RandomState(0), adaptation.outputs.labels.numpy(), []
    for stratum in np.flatnonzero(counts):
        # Evenly spaced among the images in the order of their labels, so that each class gets its share.
        members = rng.permutation(np.flatnonzero(strata == stratum))
        members = members[labels[members].argsort(kind="stable")]
        places = (np.arange(counts[stratum]) + rng.rand()) * len(members) / counts[stratum]
        chosen += members[places.astype(int)].tolist()
    return sorted(chosen)


@measuring()
def use_labels(adaptation: Adaptation, images: Tensor, labels: Tensor, temperature: float = 1) -> Labelling:
    """Picks the better model by labelled images of the site, moves its head, and estimates its accuracy."""
    before, after = (run(model, images, adaptation.head) for model in (adaptation.original, adaptation.corrected))

    def verdict_by(known: Tensor) -> Verdict:
        lead = (after.labels == labels)[known].sum() - (before.labels == labels)[known].sum()
        return Verdict.ADAPTED_BY_LABELS if lead > 0 else Verdict.KEPT_BY_LABELS if lead < 0 else adaptation.verdict

    is_right, folds = torch.zeros(len(labels), dtype=torch.bool), torch.arange(len(labels)) % MOST_FOLDS
    for fold in folds.unique():
        known, held_out = folds != fold, folds == fold
        outputs = after if verdict_by(known).is_adapted else before
        logits = outputs.logits[held_out]
        if adaptation.head is not None and known.any():
            weight, bias = head_change(outputs.features[known], outputs.logits[known], labels[known], temperature)
            logits = logits + outputs.features[held_out] @ weight.T + bias
        is_right[held_out] = logits.argmax(1) == labels[held_out]

    chosen = replace(adaptation, verdict=verdict_by(folds >= 0))
    model, examples = private_copy(chosen.model), after if chosen.verdict.is_adapted else before
    if adaptation.head is not None:
        head = model.get_submodule(adaptation.head)
        assert isinstance(head, torch.nn.Linear)
        move_head(head, examples.features, examples.logits, labels, temperature)

    strata, site_strata = strata_of(before, after), strata_of(adaptation.before, adaptation.after)
    site_strata = site_strata[~adaptation.is_blank.numpy()]
    expected = stratified_accuracy(is_right.numpy(), strata, site_strata)
    original = stratified_accuracy((before.labels == labels).numpy(), strata, site_strata)
    return Labelling(chosen, model, expected, original, examples)


def stratified_accuracy(is_right: np.ndarray, strata: np.ndarray, site_strata: np.ndarray) -> StratifiedAccuracy:
    """The first two are of the labelled images. Each stands for its stratum's share of the site."""
    counts = np.bincount(strata, minlength=len(WORTH))
    sizes = np.maximum(np.bincount(site_strata, minlength=len(WORTH)), counts > 0)
    weights = sizes[strata] / counts[strata] / sizes.sum()
    covered = weights.sum()
    return StratifiedAccuracy(
        float(weights @ is_right / covered), float(covered**2 / (weights @ weights)), float(covered)
    )
