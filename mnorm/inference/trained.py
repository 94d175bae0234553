"""A checkpoint's model as a module from resized images to probabilities."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.algorithms import Algorithm
from mnorm.algorithms.episodic import EpisodicAlgorithm
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.config.components import build_model
from mnorm.config.plugins import Plugins
from mnorm.errors import ConfigError, first_line
from mnorm.runs.checkpoint_files import load_weights, read_checkpoint


class Probabilities(nn.Module):
    """Resized images, (B, C, S, S) uint8 -> (B, classes). This is what is exported."""

    def __init__(self, model: Algorithm) -> None:
        super().__init__()
        self.model = model
        self.task: Any = None

    def scaled(self, images: Tensor) -> Tensor:
        # Inverted here, so that the user of an exported model only has to resize.
        values = images.float() / 255
        return 1 - values if self.model.spec["preprocessing"]["invert"] else values

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.model, EpisodicAlgorithm):
            return self.model.classify(self.scaled(images), self.task).logits.softmax(1)
        return self.model(self.scaled(images)).softmax(1)


def load_model(path: Path, plugins: Plugins, given: dict[str, Any]) -> Algorithm:
    """The checkpoint's model. Its data set is not needed, and so is never imported."""
    checkpoint = read_checkpoint(path)
    config = checkpoint.record.config
    for key, value in given.items():
        if value is not None and (name := plugins.add(key, value)) != (stored := config.flat().get(key)):
            raise ConfigError(f"{path} was trained with the {key} {stored}, not {name}. Pass that one.")
    algorithm, spec = plugins.load("algorithm", config.algorithm), checkpoint.content["hyper_parameters"]["spec"]
    with weights_from_checkpoint(), torch.random.fork_rng(devices=[]):
        try:
            model = build_model(algorithm, spec, config, plugins)
        except TypeError as error:
            raise ConfigError(
                f"The settings in {path} do not fit {config.algorithm} ({first_line(error)}). Use the versions of "
                "mnorm and of any plug-in that trained it."
            ) from error
    load_weights(model, checkpoint)
    return model.requires_grad_(False)
