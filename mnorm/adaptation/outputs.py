"""Runs a classifier of any make, and reads its answers."""

import copy
import math
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.copying import memo_for
from mnorm.errors import ConfigError, first_line

IMAGES_AT_ONCE = 32


class Outputs(NamedTuple):
    """What a model gave for N images.

    Attributes:
        logits: (N, classes).
        features: (N, D), the input of the head. Without a head they are the logits.
    """

    logits: Tensor
    features: Tensor

    @property
    def labels(self) -> Tensor:
        return self.logits.argmax(1)

    def only(self, images: Tensor) -> "Outputs":
        return Outputs(self.logits[images], self.features[images])


class AnswerSummary(NamedTuple):
    """How a model answers on a set of images, which needs no labels.

    Attributes:
        confidence: 0 if each answer is a guess among all classes, and 1 if each is certain.
        information: In nats, the entropy of the mean answer less the mean entropy of an answer. It is high where the
            answers are confident and differ from each other.
        largest_share: Of the images that get the same label.
    """

    confidence: float
    information: float
    largest_share: float

    @classmethod
    def of(cls, logits: Tensor) -> "AnswerSummary":
        probabilities = logits.softmax(1)
        mean_entropy = torch.special.entr(probabilities).sum(1).mean().item()
        entropy_of_mean = torch.special.entr(probabilities.mean(0)).sum().item()
        return cls(
            confidence=1 - mean_entropy / math.log(logits.shape[1]),
            information=entropy_of_mean - mean_entropy,
            largest_share=logits.argmax(1).bincount().max().item() / len(logits),
        )


def private_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode. All work is done on copies, so that the user's model never changes."""
    if isinstance(model, torch.jit.ScriptModule):
        raise ConfigError("The layers of a TorchScript model cannot be measured. Give it as it was before scripting.")
    copied = copy.deepcopy(model, memo_for(model))
    copied.eval()
    return copied


def as_input(images: Tensor, model: nn.Module) -> Tensor:
    """The images on the model's device. Floats get its dtype too."""
    weights = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    like = next(weights, images)
    return images.to(like.device, like.dtype if images.is_floating_point() else None)


def _scores_in(output: Any) -> Tensor:
    """(B, outputs) from what classifiers return: a tensor, alone or first among others."""
    if isinstance(output, Mapping):  # as in Hugging Face's transformers
        output = output.get("logits")
    if isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim not in (1, 2):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else "no logits"
        raise ConfigError(f"The model returned {found}. Give a classifier, whose output has a row for each image.")
    return output.float() if output.ndim == 2 else output.float()[:, None]


def scores_of(model: nn.Module, images: Tensor) -> Tensor:
    """One call of the model: (B, ...) -> (B, outputs)."""
    try:
        output = model(as_input(images, model))
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        if isinstance(error, ConfigError) or "memory" in str(error):
            raise
        raise ConfigError(
            f"The model failed on images of shape {tuple(images.shape[1:])} ({first_line(error)}). Give them in the "
            "size and form that it was trained on."
        ) from error
    return _scores_in(output)


def _two_classes_if_one_logit(logits: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits


def _as_logits(scores: Tensor) -> Tensor:
    """(B, outputs) -> (B, classes). Probabilities are turned back into logits."""
    are_probabilities = ((scores >= 0) & (scores <= 1)).all()
    if scores.shape[1] == 1:
        return _two_classes_if_one_logit(torch.where(are_probabilities, scores.logit(eps=1e-7), scores))
    are_probabilities = are_probabilities & ((scores.sum(1) - 1).abs() < 0.01).all()
    return torch.where(are_probabilities, scores.clamp(min=1e-30).log(), scores)


@torch.no_grad()
def find_head(model: nn.Module, images: Tensor) -> str | None:
    """The name of the last linear layer that runs, if the model returns its output, or probabilities of that."""
    calls: list[tuple[str, Tensor]] = []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                hook = layer.register_forward_hook(lambda _, __, output, name=name: calls.append((name, output)))
                hooks.enter_context(hook)
        scores = scores_of(model, images)
    if not calls or calls[-1][1].shape != scores.shape:
        return None
    name, logits = calls[-1][0], calls[-1][1].float()
    endings = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
    is_returned = any(torch.allclose(scores, ending, atol=0.01) for ending in endings)
    runs_once = [called for called, _ in calls].count(name) == 1
    return name if is_returned and runs_once else None


def answer(model: nn.Module, images: Tensor, head: str | None) -> Outputs:
    """Classifies one batch. The outputs stay on the model's device."""
    if head is None:
        logits = _as_logits(scores_of(model, images))
        return Outputs(logits, logits)
    calls: list[tuple[Tensor, Tensor]] = []
    with model.get_submodule(head).register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        scores_of(model, images)
    features, logits = calls[0]
    return Outputs(_two_classes_if_one_logit(logits.float()), features.float())


@torch.no_grad()
def run(model: nn.Module, images: Tensor, head: str | None, at_once: int = IMAGES_AT_ONCE) -> Outputs:
    """Classifies (N, ...) images, about `at_once` of them at a time. The outputs come to the CPU."""
    batches = images.tensor_split(math.ceil(len(images) / at_once))  # even ones, since some models fail on one image
    logits, features = zip(*(answer(model, batch, head) for batch in batches), strict=True)
    return Outputs(torch.cat(logits).cpu(), torch.cat(features).cpu())
