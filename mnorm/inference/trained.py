"""A trained model, adapted once, as a module from (B, C, S, S) uint8 to probabilities, (B, classes)."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

from mnorm.adaptation.adapting import measuring
from mnorm.adaptation.heads import move_head
from mnorm.adaptation.outputs import Outputs, answer, run
from mnorm.algorithms import EpisodicAlgorithm, SiteAdaptation
from mnorm.algorithms.base import seeded
from mnorm.analysis.classes import Calibration
from mnorm.backbones.factory import lay_out_weights
from mnorm.errors import ConfigError
from mnorm.inference.files import Examples


class FewShot(nn.Module):
    """A few-shot model, whose classes are those of the examples."""

    def __init__(self, model: EpisodicAlgorithm, examples: Examples) -> None:
        super().__init__()
        self.model, self.examples = model, examples
        self.as_input = Scale(model.spec["preprocessing"]["invert"])
        self.eval()
        images, labels = examples.images.to(model.device), examples.labels.to(model.device)
        with torch.no_grad(), seeded(0, model.device):
            self.task: Any = model.adapt(self.as_input(images), labels, len(examples.classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.model.classify(self.as_input(images), self.task).logits.softmax(1)

    def copy_on_cpu(self) -> "FewShot":
        """It adapts again, since a task may hold its tensors in any form."""
        return FewShot(copy.deepcopy(self.model).cpu(), self.examples)


class FixedClasses(nn.Module):
    """A model with the classes of its training.

    Args:
        as_input: From uint8 images to what `network` takes.
        head: The name of the network's last linear layer, if it ends with one.
    """

    def __init__(
        self, network: nn.Module, as_input: nn.Module, head: str | None, calibration: Calibration | None
    ) -> None:
        super().__init__()
        self.network, self.head, self.calibration = network, head, calibration
        self.as_input = copy.deepcopy(as_input)  # it moves to the device with the network
        self.requires_grad_(False).eval()
        lay_out_weights(self)

    @property
    def temperature(self) -> float:
        return 1 if self.calibration is None else self.calibration.temperature

    @property
    def knows_unlike(self) -> bool:
        return self.calibration is not None and self.calibration.class_means is not None

    def outputs(self, images: Tensor) -> Outputs:
        return answer(self.network, self.as_input(images), self.head)

    def forward(self, images: Tensor) -> Tensor:
        return (self.outputs(images).logits / self.temperature).softmax(1)

    def with_unlikeness(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, and a score, (B,), that exceeds 1 for an image which is unlike any class."""
        assert self.calibration is not None
        logits, features = self.outputs(images)
        probabilities = (logits / self.temperature).softmax(1)
        return probabilities, self.calibration.unlikeness(probabilities, features)

    def with_doubts(self, images: Tensor) -> tuple[Tensor, Sequence[str | None]]:
        logits, features = self.outputs(images)
        probabilities = (logits / self.temperature).softmax(1)
        if self.calibration is None:
            return probabilities, [None] * len(images)
        return probabilities, self.calibration.doubts(probabilities, features)

    @measuring()
    def adapt_head(self, images: Tensor, labels: Tensor) -> None:
        """Moves the head toward labelled examples."""
        if self.head is None:
            raise ConfigError("This model has no head that examples could adapt. Leave out --support.")
        logits, features = run(self.network, self.as_input(images), self.head)
        head: Any = self.network.get_submodule(self.head)
        move_head(head, features, logits, labels, self.temperature)
        if self.calibration is not None:
            self.calibration = self.calibration.with_examples(features, labels)

    def copy_on_cpu(self) -> "FixedClasses":
        on_cpu = copy.deepcopy(self).cpu()
        if isinstance(on_cpu.network, SiteAdaptation):
            on_cpu.network.site = move_data_to_device(on_cpu.network.site, "cpu")
        return on_cpu


class Scale(nn.Module):
    """uint8 -> floats from 0 to 1, as an algorithm takes them. Inverting here spares the user of an export that."""

    def __init__(self, invert: bool) -> None:
        super().__init__()
        self.invert = invert

    def forward(self, images: Tensor) -> Tensor:
        values = images.float() / 255
        return 1 - values if self.invert else values
