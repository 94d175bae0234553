"""A classifier trained on source domains, for a domain that it has never seen."""

from typing import Any, ClassVar

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec, ImageBatch, Setting
from mnorm.algorithms.base import Algorithm, Losses
from mnorm.algorithms.linear_probe import StartFromLinearProbe
from mnorm.algorithms.noise import seeded
from mnorm.algorithms.probes.transduction import dependence_on_others
from mnorm.analysis.accuracy import Scores, Unit
from mnorm.errors import ConfigError, check_count, check_number
from mnorm.norms import NormFactory
from mnorm.norms.core.moments import at_least_float32

MAX_PROBE_IMAGES = 1_000_000


class DomainGeneralization(Algorithm):
    """A linear classifier on a backbone, trained on domain-balanced batches (MetaNorm's Algorithm 2).

    Every source domain adds to the cross-entropy. Each in turn is the meta-target, which gets no KL.
    Transductive only if its norm is.

    Args:
        probe_images: If set, the head starts as a logistic regression on the features of this many training images.
            It suits pretrained weights.
    """

    settings: ClassVar[tuple[Setting, ...]] = ("domains",)
    unit: ClassVar[Unit] = "image"
    default_backbone = "resnet18"
    _scored_logits: Tensor | None = None

    def __init__(self, spec: DataSpec, probe_images: int | None = None, **kwargs: Any) -> None:
        super().__init__(spec, **kwargs)
        self.head = nn.Linear(self.num_features, len(spec["classes"]))
        if probe_images is not None:
            check_count("model.probe_images", probe_images)
            check_number("model.probe_images", probe_images, 1, MAX_PROBE_IMAGES)
        self.probe_images = probe_images

    def configure_callbacks(self) -> list[pl.Callback]:
        return [*super().configure_callbacks(), *([StartFromLinearProbe()] if self.probe_images else [])]

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: Setting) -> None:
        super().check_pairing(norm, setting)
        if norm.kind.needs_support:
            raise ConfigError(
                f"The norm {norm.name} takes its moments from a support set, and domain generalization has "
                "none. Set --model.norm to one that needs none, such as metanorm, frozen or cbn."
            )

    def forward(self, images: Tensor) -> Tensor:
        """(B, C, H, W), uint8 or floats from 0 to 1 -> logits (B, classes)."""
        return at_least_float32(self.head(self.network(self.standardize(images))))

    def losses(self, batch: ImageBatch) -> Losses:
        with seeded(batch.seed, self.device):
            output = self.network.domains(
                self.standardize(batch.images),
                batch.domains,
                batch.meta_target,
                with_kl=self.kl_weight > 0,
                domain_count=len(self.spec["sources"]),
                across_ranks=torch.distributed.is_initialized(),
            )
        logits = at_least_float32(self.head(output.features))
        accuracy = (logits.argmax(1) == batch.labels).float().mean()
        return Losses(cross_entropy(logits, batch.labels), accuracy, output.layer_kl)

    def scores(self, batch: ImageBatch) -> Scores:
        self._scored_logits = logits = self(batch.images)
        correct = (logits.argmax(1) == batch.labels).long()
        loss = cross_entropy(logits, batch.labels, reduction="none")
        return Scores(batch.ids, correct, torch.ones_like(correct), loss)

    def validation_step(self, batch: ImageBatch, batch_index: int) -> dict[str, Any]:
        """Beside the scores, the logits behind them. They are None if a subclass scores in its own way."""
        self._scored_logits = None
        return {**super().validation_step(batch, batch_index), "logits": self._scored_logits}

    def query_dependence(self, batch: ImageBatch) -> float:
        return dependence_on_others(self, batch.images)

    def predict_step(self, batch: ImageBatch, batch_index: int) -> Tensor:
        """Class probabilities, (B, classes)."""
        return self(batch.images).softmax(1)
