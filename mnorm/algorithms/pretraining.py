"""Pretraining for few-shot learning: a cosine classifier of all training classes (Gidaris & Komodakis, CVPR 2018)."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec, Episode
from mnorm.algorithms.base import Losses, seeded
from mnorm.algorithms.protonet import ProtoNet
from mnorm.errors import ConfigError
from mnorm.norms import NormFactory, NormLike
from mnorm.norms.moments import at_least_float32


class Pretraining(ProtoNet):
    """Trains the backbone to tell all training classes apart, as a start for any few-shot algorithm.

    The images of an update's episodes form one batch. Validation and test are those of ProtoNets.

    Args:
        cosine_scale: A logit is this times the cosine similarity to a class's weights. It is not learned: it would
            grow, and the features would then serve new classes worse.
    """

    def __init__(self, spec: DataSpec, norm: NormLike = "cbn", cosine_scale: float = 10, **kwargs: Any) -> None:
        super().__init__(spec, norm=norm, cosine_scale=cosine_scale, **kwargs)
        self.head = nn.Linear(self.num_features, len(spec["classes"]) * spec.get("turns", 1), bias=False)

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: str) -> None:
        super().check_pairing(norm, setting)
        if norm.kind.needs_support or norm.kind.has_kl:
            raise ConfigError(
                f"Pretraining has no support sets for the norm {norm.name}. Pretrain with --model.norm cbn, and give "
                f"{norm.name} to the run that starts from the weights."
            )

    @property
    def depends_on_ranks(self) -> bool:
        return True  # a rank's share of an update is one batch

    def groups(self, batch: list[Episode]) -> list[list[Episode]]:
        return [batch]

    def losses(self, batch: list[Episode]) -> Losses:
        images, labels = [], []
        for episode in batch:
            if episode.classes is None:
                raise ConfigError("Pretraining needs each episode's `classes`, which this data module does not give.")
            images += [episode.support_images, episode.query_images]
            labels += [episode.classes[episode.support_labels], episode.classes[episode.query_labels]]
        with seeded(batch[0].seed, self.device):
            features = self.network(self.standardize(torch.cat(images)))
        with torch.autocast(self.device.type, enabled=False):
            logits = self._similarities(at_least_float32(features), self.head.weight)
        classes = torch.cat(labels)
        return Losses(cross_entropy(logits, classes), (logits.argmax(1) == classes).float().mean(), {})
