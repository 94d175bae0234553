"""A classifier trained on source domains, for a domain that it has never seen."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, get_args

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec, ImageBatch
from data_modules.sampling.loading import BatchSlice
from mnorm.adaptation.heads import logistic_regression
from mnorm.algorithms.base import Algorithm, Losses, seeded
from mnorm.algorithms.cuda_graphs import KeepGraphsValid, replayed
from mnorm.algorithms.measurements import dependence_on_others
from mnorm.analysis.accuracy import Scores, Unit
from mnorm.errors import ConfigError, check_choice, check_count, check_limit
from mnorm.norms import Norm, NormalizedNetwork, NormFactory
from mnorm.norms.domains import joined_over_ranks
from mnorm.norms.moments import at_least_float32
from mnorm.norms.styles import StyleNorm

ChooseBy = Literal["accuracy", "balanced_accuracy"]

PROBE_BATCH_SIZE = 48


class DomainGeneralization(Algorithm):
    """A linear classifier on a backbone, trained on domain-balanced batches (MetaNorm's Algorithm 2).

    Every source domain adds to the cross-entropy. Each in turn is the meta-target, which gets no KL.
    Transductive only if its norm is.

    Args:
        probe_images: If set, the head starts as a logistic regression on the features of this many training images.
            It suits pretrained weights, whose features a random head's gradients would distort. Weights whose own head
            is for these classes keep that instead.
        choose_by: The validation score that chooses the best checkpoint: accuracy, or balanced_accuracy, the mean over
            the classes.
        cuda_graphs: Whether a training step's forward and backward pass are compiled, and on a GPU replayed as CUDA
            graphs. It has not been run on a GPU. It is not saved, and changes only rounding and random draws.
    """

    settings: ClassVar[tuple[str, ...]] = ("domains",)
    unit: ClassVar[Unit] = "image"
    default_backbone = "resnet18"
    _images_seen = 0  # from loaders whose batches have no ids

    def __init__(
        self,
        spec: DataSpec,
        probe_images: int | None = None,
        choose_by: ChooseBy = "accuracy",
        cuda_graphs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.head = nn.Linear(self.num_features, len(spec["classes"]))
        trained = self.trained_head and self.trained_head.for_classes(spec["classes"])
        self.keeps_head = trained is not None
        if trained is not None:
            self.head.load_state_dict(trained)
        if probe_images is not None:
            check_count("model.probe_images", probe_images)
            check_limit("model.probe_images", probe_images, "probe images")
        self.probe_images = probe_images
        check_choice("model.choose_by", choose_by, get_args(ChooseBy))
        self.choose_by = choose_by
        if cuda_graphs and spec["setting"] != "domains":
            raise ConfigError("A step on sites has no fixed shapes to replay. Set --model.cuda_graphs false.")
        self.cuda_graphs = cuda_graphs

    @property
    def validation_score(self) -> float:
        if self.choose_by == "balanced_accuracy" and self.answers is not None:
            return self.answers.balanced_accuracy
        return super().validation_score

    def _callback_kinds(self) -> list[type[pl.Callback]]:
        return [*super()._callback_kinds(), StartFromLinearProbe, KeepGraphsValid]

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: str) -> None:
        super().check_pairing(norm, setting)
        if norm.kind.needs_support and setting == "domains":
            raise ConfigError(
                f"The norm {norm.name} takes its moments from a support set, and domain generalization has "
                "none. Set --model.norm to one that needs none, such as metanorm, frozen or cbn."
            )

    def _differs_by_rank(self, layer: nn.Module) -> bool:
        """A rank has only its share of a batch: for batch moments, for mixing styles, and for seeding dropout."""
        if isinstance(layer, StyleNorm) or (isinstance(layer, Norm) and layer.transductive):
            return True
        is_dropout = "drop" in type(layer).__name__.lower() or type(layer).__name__ == "StochasticDepth"
        return super()._differs_by_rank(layer) or (
            is_dropout and getattr(layer, "drop_prob", getattr(layer, "p", 1)) > 0
        )

    def forward(self, images: Tensor) -> Tensor:
        """(B, C, H, W), uint8 or floats from 0 to 1 -> logits (B, classes)."""
        return at_least_float32(self.head(self.network(self.standardize(images))))

    def features(self, batch: ImageBatch) -> Tensor:
        """(B, D): what the head gets."""
        return self.network(self.standardize(batch.images))

    def logits(self, batch: ImageBatch) -> Tensor:
        return self(batch.images)

    @contextmanager
    def recording_features(self) -> Iterator[list[Tensor]]:
        """The list gets the head's input, (B, D), at each of its calls in this block."""
        features: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: features.append(at_least_float32(inputs[0]))):
            yield features

    def losses(self, batch: ImageBatch) -> Losses:
        # A tensor, since a CUDA graph would keep the number with which it was recorded.
        meta_target = None if batch.meta_target is None else batch.labels.new_full((), batch.meta_target)
        compute = replayed(DomainGeneralization._losses) if self.cuda_graphs else DomainGeneralization._losses
        with seeded(batch.seed, self.device):
            return compute(self, batch.images, batch.labels, batch.domains, meta_target)

    def _losses(self, images: Tensor, labels: Tensor, domains: Tensor, meta_target: Tensor | None) -> Losses:
        output = NormalizedNetwork.domains(
            self.network,
            self.standardize(images),
            domains,
            meta_target,
            with_kl=self.kl_weight > 0,
            domain_count=len(self.spec["sources"]),
            across_ranks=torch.distributed.is_initialized(),
        )
        penalty = self._penalty(output.features, labels, domains)
        logits = at_least_float32(self.head(output.features))
        accuracy = (logits.argmax(1) == labels).float().mean()
        return Losses(cross_entropy(logits, labels), accuracy, output.layer_kl, penalty)

    def feature_penalty(self, features: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
        """Override this to add a scalar to the loss, such as a distance between the domains' features.

        It gets a whole training batch, also on several devices: (B, D), (B,) and (B,), with the sources counted from 0.
        """
        raise NotImplementedError

    def _penalty(self, features: Tensor, labels: Tensor, domains: Tensor) -> Tensor | float:
        if type(self).feature_penalty is DomainGeneralization.feature_penalty:
            return 0.0
        with torch.autocast(self.device.type, enabled=False):
            batch = map(joined_over_ranks, (at_least_float32(features), labels, domains))
            return torch.as_tensor(self.feature_penalty(*batch), device=self.device)

    def scores(self, batch: ImageBatch) -> Scores:
        with self.recording_features() as features:
            logits = self.logits(batch)
        correct = (logits.argmax(1) == batch.labels).long()
        return Scores(
            ids=batch.ids,
            correct=correct,
            total=torch.ones_like(correct),
            cross_entropy=cross_entropy(logits, batch.labels, reduction="none"),
            labels=batch.labels,
            logits=logits,
            features=features[0] if len(features) == 1 else None,  # a subclass may call the head in its own way
        )

    def as_batch(self, batch: Any) -> Any:
        """Takes a plain DataLoader's (images, labels) or (images, labels, domains) too."""
        if type(batch) not in (list, tuple) or not isinstance(batch[0], Tensor):
            return batch
        images, labels, *rest = batch
        domains = rest[0] if rest else torch.zeros_like(labels)
        numbers = self._images_seen + torch.arange(len(labels), device=labels.device)
        self._images_seen += len(labels)
        ids = numbers * self.trainer.world_size + self.global_rank
        meta_target = self.global_step % len(self.spec["sources"])
        return ImageBatch(images, labels, domains, ids, meta_target, seed=int(torch.randint(2**31, ())))

    def query_dependence(self, batch: ImageBatch) -> float:
        return dependence_on_others(self, batch.images)

    def predict_step(self, batch: ImageBatch, batch_index: int) -> Tensor:
        """Class probabilities, (B, classes)."""
        return self.probabilities(self.logits(self.as_batch(batch)))


class StartFromLinearProbe(pl.Callback):
    """Before the first update, fits the head to the features of the run's first `probe_images` training images."""

    _is_fitted = False

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        self._is_fitted = False

    def on_sanity_check_start(self, trainer: Any, model: Any) -> None:
        self.on_train_start(trainer, model)  # a validation before training is to score the probe

    def on_train_start(self, trainer: Any, model: Any) -> None:
        has_a_head = model.keeps_head or trainer.ckpt_path is not None or trainer.global_step > 0
        if not model.probe_images or has_a_head or self._is_fitted:
            return
        self._is_fitted = True
        if not hasattr(trainer.datamodule, "training_batches"):
            raise ConfigError("probe_images draws its images from one of mnorm's data modules. Pass one to fit.")
        # Every rank uses the same images, so the head does not depend on the number of devices.
        draw, items = trainer.datamodule.training_batches(), range(model.probe_images)
        features, labels = [], []
        model.eval()
        with torch.no_grad(), trainer.precision_plugin.train_step_context():
            for start in items[::PROBE_BATCH_SIZE]:
                drawn = draw(BatchSlice(0, items[start : start + PROBE_BATCH_SIZE]))
                for batch in drawn if isinstance(drawn, list) else [drawn]:
                    features.append(model.features(move_data_to_device(batch, model.device)).cpu().double())
                    labels.append(batch.labels)
        model.train()
        weight, bias = logistic_regression(torch.cat(features), torch.cat(labels), model.head.out_features)
        weight, bias = weight.to(model.head.weight.dtype), bias.to(model.head.bias.dtype)  # MPS has no float64
        model.head.load_state_dict(trainer.strategy.broadcast({"weight": weight, "bias": bias}))
