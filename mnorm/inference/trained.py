"""A checkpoint's model, adapted once, as a module from (B, C, S, S) uint8 to probabilities, (B, classes)."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

from data_modules.datasets.splits import find_name
from data_modules.errors import truncated_list
from mnorm.algorithms import Algorithm, DomainGeneralization, EpisodicAlgorithm, SiteAdaptation
from mnorm.algorithms.base import seeded
from mnorm.errors import ConfigError
from mnorm.inference.files import Examples
from mnorm.inference.folding import folded
from mnorm.inference.nearest_mean import EXAMPLES_AT_ONCE


class FewShot(nn.Module):
    """A few-shot model, whose classes are those of the examples."""

    def __init__(self, model: EpisodicAlgorithm, examples: Examples) -> None:
        super().__init__()
        self.model, self.examples = model, examples
        self.eval()
        images, labels = examples.images.to(model.device), examples.labels.to(model.device)
        with torch.no_grad(), seeded(0, model.device):
            self.task: Any = model.adapt(_scaled(images, model), labels, len(examples.classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.model.classify(_scaled(images, self.model), self.task).logits.softmax(1)

    def copy_on_cpu(self) -> "FewShot":
        """It adapts again, since a task may hold its tensors in any form."""
        return FewShot(copy.deepcopy(self.model).cpu(), self.examples)


class FixedClasses(nn.Module):
    """A model with the classes of its training. A site's moments are inferred once, and are constants from then on."""

    def __init__(self, model: Algorithm, site_images: Tensor | None) -> None:
        super().__init__()
        self.site: dict[str, Any] = {}
        model.eval()
        if isinstance(model, SiteAdaptation):
            with torch.no_grad():
                scaled = None if site_images is None else _scaled(site_images.to(model.device), model)
                self.site = {"site": model.adapt(scaled)}
        size, channels = (model.spec["preprocessing"][key] for key in ("size", "channels"))
        noise = torch.rand(2, channels, size, size, generator=torch.Generator().manual_seed(0)).to(model.device)
        self.model = folded(model, lambda candidate: candidate(noise, **self.site))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.model.probabilities(self.model(_scaled(images, self.model), **self.site))

    def with_doubts(self, images: Tensor) -> tuple[Tensor, Sequence[str | None]]:
        if (calibration := self.model.calibration) is None:
            return self(images), [None] * len(images)
        probabilities, features = self._with_features(images)
        return probabilities, calibration.doubts(probabilities, features)

    @torch.no_grad()
    def adapt_head(self, examples: Examples) -> None:
        assert isinstance(self.model, DomainGeneralization)
        known = self.model.spec["classes"]
        labels = {name: find_name(name, known) for name in examples.classes}
        if unknown := [name for name, label in labels.items() if label is None]:
            raise ConfigError(
                f"--support has classes that the model does not know: {truncated_list(unknown)}. Give them the names "
                f"of its classes: {truncated_list(known)}. For other classes, leave out --ckpt_path."
            )
        batches = examples.images.split(EXAMPLES_AT_ONCE)
        features = [self._with_features(images.to(self.model.device))[1] for images in batches]
        if features[0] is None:
            raise ConfigError("This model does not call its head once for each image. Leave out --support.")
        self.model.adapt_head(torch.cat(features), torch.tensor(list(labels.values()))[examples.labels])

    def _with_features(self, images: Tensor) -> tuple[Tensor, Any]:
        if not isinstance(self.model, DomainGeneralization):
            return self(images), None
        with self.model.recording_features() as features:
            probabilities = self(images)
        return probabilities, features[0] if len(features) == 1 else None

    def copy_on_cpu(self) -> "FixedClasses":
        on_cpu = copy.deepcopy(self).cpu()
        on_cpu.site = move_data_to_device(self.site, "cpu")
        return on_cpu


def _scaled(images: Tensor, model: Algorithm) -> Tensor:
    # Inverted here, so that the user of an exported model only has to resize.
    values = images.float() / 255
    return 1 - values if model.spec["preprocessing"]["invert"] else values
