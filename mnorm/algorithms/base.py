"""What all algorithms share: the network with its norm, the loss, the optimizer and the logs."""

from typing import Any, ClassVar, NamedTuple, Self, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import Precision
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities import GradClipAlgorithmType
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from data_modules.batches import DataSpec, Setting
from mnorm.algorithms.optimization import SCHEDULES, Schedule, parameter_groups, rate_factor
from mnorm.algorithms.transduction import DEPENDENCE_TOLERANCE
from mnorm.analysis.accuracy import AccuracyWithInterval, Evaluation, Scores, Unit
from mnorm.backbones.factory import choose_architecture, create_backbone
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.errors import ConfigError, check_choice, check_count, check_number
from mnorm.formats import CHECKPOINT_FORMAT, CHECKPOINT_FORMAT_KEY, check_format
from mnorm.norms import NormalizedNetwork, NormFactory, convert
from mnorm.norms.core.factory import NormLike

PROBED_BATCHES = 3  # of each test, on which transduction is measured


class Losses(NamedTuple):
    """The scalars of one training batch."""

    cross_entropy: Tensor
    accuracy: Tensor
    layer_kl: dict[str, Tensor]
    penalty: Tensor | float = 0.0  # any further term of the loss


class Algorithm(pl.LightningModule):
    """Trains a backbone with loss = cross-entropy + λ·KL. A subclass supplies `losses` and `scores`.

    Args:
        spec: The data module's `spec`.
        norm: The norm's name; `mnorm list` shows them. It changes the norm and nothing else.
        norm_options: The norm's own options, such as hidden or kl_target for metanorm.
        kl_weight: λ. At 0 the KL term is not computed.
        backbone: conv4, conv5, conv4_finn, conv4_versa, conv5_versa, or any architecture of timm's. By default
            the one that `pretrained` implies.
        pretrained: timm/<name>, torchvision for its ImageNet weights, a file, or null for a random start.
        filters: Channels in each layer of the conv networks.
        lr: Adam's rate; under a schedule, its peak.
        head_lr: The rate of all that follows the backbone, if not `lr`.
        hypernet_lr: The rate of MetaNorm's hypernetworks, by default `lr`, or under MAML a tenth of it.
        weight_decay: Decoupled decay of all weights but biases and the norms' own.
        schedule: How the rates change over trainer.max_steps.
        halve_every: Updates between halvings, under the halving schedule.
        compile: Whether the backbone runs through torch.compile. It is not saved, and changes only rounding.
    """

    settings: ClassVar[tuple[Setting, ...]]
    unit: ClassVar[Unit]
    default_backbone: ClassVar[str] = "conv4"
    hypernet_lr_share: ClassVar[float] = 1.0
    test_options: ClassVar[tuple[str, ...]] = ()
    """The arguments that may differ between training and a later test."""

    def __init__(
        self,
        spec: DataSpec,
        norm: NormLike = "metanorm",
        norm_options: dict[str, bool | int | float | str] | None = None,
        kl_weight: float = 1e-3,
        backbone: str | None = None,
        pretrained: str | None = None,
        filters: int = 64,
        lr: float = 1e-3,
        head_lr: float | None = None,
        hypernet_lr: float | None = None,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        halve_every: int = 2000,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.norm = NormFactory(norm, **(norm_options or {}))
        self.check_pairing(self.norm, spec["setting"])
        self.rates = {
            "backbone": lr,
            "head": lr if head_lr is None else head_lr,
            "hypernetworks": lr * self.hypernet_lr_share if hypernet_lr is None else hypernet_lr,
        }
        for key, value in zip(("lr", "head_lr", "hypernet_lr"), self.rates.values(), strict=True):
            check_number(f"model.{key}", value)
        check_number("model.kl_weight", kl_weight)
        check_number("model.weight_decay", weight_decay)
        check_count("model.filters", filters)
        check_count("model.halve_every", halve_every)
        check_choice("model.schedule", schedule, SCHEDULES)
        self.save_hyperparameters(ignore="compile", logger=False)
        # Checkpoints hold plain values only, whatever form the norm was given in.
        self.hparams.update(norm=self.norm.name, norm_options=self.norm.options)

        self.spec = spec
        self.kl_weight = kl_weight
        self.architecture = choose_architecture(backbone, pretrained, self.default_backbone)
        channels, size = spec["preprocessing"]["channels"], spec["preprocessing"]["size"]
        built = create_backbone(self.architecture, pretrained, channels, size, filters)
        self.standardize = built.standardize
        self.num_features = built.num_features
        self.network = self._convert(self.prepare_backbone(built.network), channels, size)
        if compile:
            self.network.backbone.compile()

        self.metric = AccuracyWithInterval(self.unit)
        self.evaluation: Evaluation | None = None  # of the latest validation or test
        self.dependence = 0.0  # the largest `query_dependence` that it found
        self._passes: list[Tensor] = []

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: Setting) -> None:
        """Refuses a norm or a kind of data with which this algorithm cannot work."""
        if setting not in cls.settings:
            raise ConfigError(
                f"{cls.__name__} is for {' or '.join(cls.settings)} data, but this data set is for {setting}. "
                "Start from a preset for that setting; `mnorm list` shows them."
            )

    def prepare_backbone(self, backbone: nn.Module) -> nn.Module:
        """The place to wrap or freeze the backbone, before its norms are replaced."""
        return backbone

    def _convert(self, backbone: nn.Module, channels: int, size: int) -> NormalizedNetwork:
        options = {"domains": len(self.spec["sources"])} if self.norm.kind.needs_domains else {}
        if options.keys() & self.norm.options.keys():
            raise ConfigError("Leave out the norm option domains: it is the data's number of source domains.")
        # A norm that draws initial weights must not shift the draws of the layers built after it.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            network = convert(backbone, self.norm, **options)
            if any(map(nn.parameter.is_lazy, network.parameters())):  # they take their size from an image
                network.eval().support(self.standardize(torch.zeros(1, channels, size, size)))
        return network.train()

    @property
    def transductive(self) -> bool:
        """Whether, in the latest test, an image's logits depended on the other test images."""
        return self.dependence > DEPENDENCE_TOLERANCE

    def losses(self, batch: Any) -> Losses:
        raise NotImplementedError

    def scores(self, batch: Any) -> Scores:
        raise NotImplementedError

    def query_dependence(self, batch: Any) -> float:
        """How far one test image's logits move when the others turn to noise, as a share of their size."""
        raise NotImplementedError

    def norm_logs(self, batch: Any) -> dict[str, Tensor]:
        """What the norm has learned, for TensorBoard."""
        return {}

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        cross_entropy, accuracy, layer_kl, penalty = self.losses(batch)
        kl = sum(layer_kl.values(), start=torch.zeros_like(cross_entropy))
        loss = cross_entropy + self.kl_weight * kl + penalty

        logs = {"train/loss": loss, "train/cross_entropy": cross_entropy, "train/accuracy": accuracy}
        if layer_kl:
            logs |= {"train/kl": kl} | {f"kl/{layer}": value for layer, value in layer_kl.items()}
        self._log_update(logs | self.norm_logs(batch), batch_index)
        return loss

    def _log_update(self, logs: dict[str, Tensor], batch_index: int) -> None:
        """Logs means over a whole update: all ranks, and all accumulated passes."""
        step, trainer = self.global_step + 1, cast(Any, self.trainer)
        is_last = step == trainer.max_steps
        if not (is_last or (trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0)):
            return
        self._passes.append(torch.stack([value.detach().float() for value in logs.values()]))
        if (batch_index + 1) % trainer.accumulate_grad_batches == 0:
            means = trainer.strategy.reduce(torch.stack(self._passes).mean(0))
            self._passes.clear()
            rates = {f"lr/{group['name']}": group["lr"] for group in trainer.optimizers[0].param_groups}
            values = dict(zip(logs, means.tolist(), strict=True)) | rates
            self.log_dict(values, logger=False)  # for callbacks
            # Straight to the loggers, since Lightning's count of logging steps can shift on a resume.
            for logger in self.loggers:
                logger.log_metrics(values, step)
                logger.save()
            trainer.should_stop |= is_last  # makes Lightning validate now, whatever its interval

    def validation_step(self, batch: Any, batch_index: int) -> None:
        self.metric.update(self.scores(batch))
        if batch_index < PROBED_BATCHES and self.trainer.state.fn != TrainerFn.FITTING:
            self.dependence = max(self.dependence, self.query_dependence(batch))

    def test_step(self, batch: Any, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def on_validation_epoch_start(self) -> None:
        self.metric.reset()
        self.dependence = 0.0

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, split: str) -> None:
        self.evaluation = evaluation = self.metric.compute()
        dependence = torch.tensor(self.dependence, device=self.device)
        self.dependence = float(self.trainer.strategy.reduce(dependence, reduce_op="max"))
        accuracy = evaluation.accuracy
        logs = {"accuracy": accuracy.mean, "cross_entropy": evaluation.cross_entropy}
        if accuracy.interval is not None and accuracy.ci95 is not None:
            low, high = accuracy.interval
            logs |= {"ci95": accuracy.ci95, "accuracy_low": low, "accuracy_high": high}
        named = {f"{split}/{name}": value for name, value in logs.items()}
        self.log_dict(named | {"step": float(self.global_step)}, rank_zero_only=True)  # the ranks already agree

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = parameter_groups(self, self.network, self.rates, self.hparams["weight_decay"])
        # With float16's loss scaling, a fused step would unscale the gradients only after they were clipped.
        optimizer = torch.optim.AdamW(groups, fused=getattr(self.trainer.precision_plugin, "scaler", None) is None)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._rate_factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Under bfloat16 nothing is scaled, but Lightning's mixed precision refuses a fused optimizer all the same.
        by = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, by)

    def _rate_factor(self, step: int) -> float:
        return rate_factor(step, self.hparams["schedule"], self.trainer.max_steps, self.hparams["halve_every"])

    def on_train_start(self) -> None:
        # A checkpoint restores the rate of its own schedule, which a raised max_steps has replaced.
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * self._rate_factor(self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_FORMAT_KEY] = CHECKPOINT_FORMAT

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format("The checkpoint", checkpoint.get(CHECKPOINT_FORMAT_KEY), CHECKPOINT_FORMAT)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's, but it reads only tensors and plain values, and downloads nothing."""
        kwargs.setdefault("weights_only", True)
        with weights_from_checkpoint():
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
