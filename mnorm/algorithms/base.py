"""The base class of all algorithms: a backbone with a norm, and the loss that trains it."""

import inspect
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from data_modules.batches import DataSpec
from mnorm.adaptation.adapting import MOST_SOURCE_IMAGES
from mnorm.algorithms.callbacks import CALLBACKS, keeping_own_callbacks
from mnorm.algorithms.measurements import DEPENDENCE_TOLERANCE
from mnorm.algorithms.new_sites import stored_source
from mnorm.algorithms.optimization import Optimization, OptimizerName, Schedule, clip_gradients, fine_tuning_rate
from mnorm.analysis.accuracy import Evaluation, Scores, Unit
from mnorm.analysis.classes import Answers, Calibration
from mnorm.backbones.factory import BackboneLike, choose_architecture, create_backbone
from mnorm.backbones.pretrained import ARCHITECTURE_KEY, load_norm_weights, weights_from_checkpoint
from mnorm.errors import ConfigError, check_count, check_limit, check_number
from mnorm.migrations import CHECKPOINT_FORMAT_KEY, FORMAT, migrate_checkpoint
from mnorm.norms import Norm, NormalizedNetwork, NormFactory, NormLike, convert
from mnorm.norms.registry import UnknownNameError

CALIBRATION_KEY = "calibration"  # in a checkpoint. It is no part of the state dict, which gets averaged
SOURCE_KEY = "source"  # likewise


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
        norm: A norm's name (`mnorm list` shows them), or a subclass of `Norm`.
        norm_options: The norm's own options. Every norm also takes `layers`: a number, to give it to only the first
            so many layers, or a name, a pattern or a list of those. The other layers are `frozen` or `metabn`.
        kl_weight: The weight λ of the KL term. At 0 the term is not computed.
        backbone: conv4, conv5, conv4_finn, conv4_versa, conv5_versa, a timm architecture, your own nn.Module, or a
            class or function that returns one. By default, the architecture that `pretrained` implies.
        pretrained: timm/<name>, hf-hub:<repository>, a folder that timm saved, torchvision for its ImageNet weights, a
            file, or null for a random start.
        filters: The number of channels in each layer of the conv networks, at most 2048.
        lr: The learning rate. Under a schedule, its peak. With null it suits the pretrained network: 2e-4 for one with
            batch norm, and 2e-5 for others, such as a ViT or a ConvNeXt.
        head_lr: The learning rate of all layers after the backbone. By default `lr`.
        hypernet_lr: The learning rate of the weights with which a norm chooses its moments, such as hypernetworks. By
            default `lr`, or a tenth of it under MAML.
        weight_decay: Weight decay, which AdamW decouples. Biases and the norms' own weights are exempt.
        schedule: How the learning rates change over trainer.max_steps.
        halve_every: The number of updates between halvings, under the halving schedule.
        compile: Whether the backbone runs through torch.compile. It is not saved, and changes only rounding.
        optimizer: adamw, or sgd with momentum.
        momentum: SGD's momentum, or AdamW's β₁.
        average_decay: If set, validation and test use a moving average of the weights, with this decay for each
            update, such as 0.99. At 1 it is the plain mean over all updates.
    """

    settings: ClassVar[tuple[str, ...]]
    unit: ClassVar[Unit]
    default_backbone: ClassVar[str] = "conv4"
    hypernet_lr_share: ClassVar[float] = 1.0
    test_options: ClassVar[tuple[str, ...]] = ()
    """In your own algorithm: the names of its own constructor arguments that may change between training and test."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # In Lightning, an override of this hook need not call super().
        cls.configure_callbacks = keeping_own_callbacks(cls.configure_callbacks)  # type: ignore[method-assign]
        cls.__signature__ = _with_inherited_arguments(cls)  # type: ignore[attr-defined]

    def __init__(
        self,
        spec: DataSpec,
        norm: NormLike = "metanorm",
        norm_options: dict[str, Any] | None = None,
        kl_weight: float = 1e-3,
        backbone: BackboneLike | None = None,
        pretrained: str | None = None,
        filters: int = 64,
        lr: float | None = 1e-3,
        head_lr: float | None = None,
        hypernet_lr: float | None = None,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        halve_every: int = 2000,
        compile: bool = False,
        optimizer: OptimizerName = "adamw",
        momentum: float = 0.9,
        average_decay: float | None = None,
    ) -> None:
        super().__init__()
        self.norm = NormFactory(norm, **(norm_options or {}))
        self.check_pairing(self.norm, spec["setting"])
        check_number("model.kl_weight", kl_weight)
        check_count("model.filters", filters)
        check_limit("model.filters", filters, "filters")
        self.spec = spec
        self.kl_weight = kl_weight
        self.architecture = choose_architecture(backbone, pretrained, self.default_backbone)
        # Checkpoints hold plain values only, so a norm or backbone given as an object is stored by its name.
        self.save_hyperparameters(ignore=["backbone", "compile", "cuda_graphs"], logger=False)
        self.hparams.update(norm=self.norm.name, norm_options=self.norm.options)
        self.hparams.update(backbone=None if backbone is None else self.architecture)

        channels, size = spec["preprocessing"]["channels"], spec["preprocessing"]["size"]
        source = self.architecture if backbone is None else backbone
        built = create_backbone(source, pretrained, channels, size, filters, self.norm.kind.replaces_layers)
        if lr is None:
            lr = fine_tuning_rate(built.network)
        check_number("model.lr", lr)  # here, since the other learning rates default to multiples of it
        self.optimization = Optimization(
            lr=lr,
            head_lr=lr if head_lr is None else head_lr,
            hypernet_lr=lr * self.hypernet_lr_share if hypernet_lr is None else hypernet_lr,
            weight_decay=weight_decay,
            schedule=schedule,
            halve_every=halve_every,
            optimizer=optimizer,
            momentum=momentum,
            average_decay=average_decay,
        )
        self.standardize = built.standardize
        self.num_features = built.num_features
        self.trained_head = built.head
        self.network = self._convert(self.prepare_backbone(built.network))
        load_norm_weights(self.network, built.norm_weights, pretrained)
        if compile:
            self.network.compile()

        self.loss_terms: dict[str, Tensor] = {}  # of the latest training step, by the tag under which each is logged
        self.evaluation: Evaluation | None = None  # the result of the latest validation or test
        self.dependence = 0.0  # the largest `query_dependence` found in it
        self.answers: Answers | None = None  # with fixed classes: what it gave for each image
        self.calibration: Calibration | None = None  # with fixed classes: from the latest validation of the training
        self.source: dict[str, Any] | None = None  # with fixed classes: what a checkpoint holds for adapting to a site

    def _convert(self, backbone: nn.Module) -> NormalizedNetwork:
        """`backbone` with the norm, sized for the data's images and source domains, and in training mode."""
        options = {"domains": len(self.spec["sources"])} if self.norm.kind.needs_domains else {}
        if options.keys() & self.norm.options.keys():
            raise ConfigError("Leave out the norm option domains: it is set to the data's number of source domains.")
        # A norm that draws initial weights must not change the draws of the layers built after it.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            network = convert(backbone, self.norm, **options).eval()
            if any(map(nn.parameter.is_lazy, network.parameters())):  # they take their size from the first image
                channels, size = self.spec["preprocessing"]["channels"], self.spec["preprocessing"]["size"]
                image = self.standardize(torch.zeros(1, channels, size, size))
                if self.norm.kind.needs_domains:
                    network(image)
                else:
                    NormalizedNetwork.support(network, image)
        return network.train()

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: str) -> None:
        """Raises ConfigError if this algorithm cannot work with the norm or the kind of data."""
        if setting not in cls.settings:
            raise ConfigError(
                f"{cls.__name__} is for {' or '.join(cls.settings)} data, but this data set is for {setting}. "
                "Start from a preset for that setting; `mnorm list` shows them."
            )

    def prepare_backbone(self, backbone: nn.Module) -> nn.Module:
        """Override this to wrap or freeze the backbone before its norms are replaced."""
        return backbone

    @property
    def transductive(self) -> bool:
        """Whether, in the latest test, an image's logits depended on the other test images."""
        return self.dependence > DEPENDENCE_TOLERANCE

    @property
    def adapts_itself(self) -> bool:
        """Whether the model has `at_site`, by which its norm adapts to a site's unlabelled images."""
        return False

    @property
    def validation_score(self) -> float:
        """Of the latest validation. The checkpoint with the highest is the best."""
        assert self.evaluation is not None
        return self.evaluation.accuracy.mean

    @property
    def depends_on_ranks(self) -> bool:
        """Whether training on another number of ranks gives other weights."""
        return any(map(self._differs_by_rank, self.network.modules()))

    def _differs_by_rank(self, layer: nn.Module) -> bool:
        """Whether the layer's running statistics follow one rank's share of an update."""
        if isinstance(layer, Norm):
            return layer.tracks_statistics and not layer.spans_ranks
        return isinstance(layer, _BatchNorm) and layer.num_features > 0  # a norm's handle has no channels

    def as_batch(self, batch: Any) -> Any:
        """What a loader gave, as `losses` and `scores` take it."""
        return batch

    def losses(self, batch: Any) -> Losses:
        """The terms of the loss on a training batch."""
        raise NotImplementedError

    def scores(self, batch: Any) -> Scores:
        """The score of each episode or image in a validation or test batch."""
        raise NotImplementedError

    def query_dependence(self, batch: Any) -> float:
        """How far one test image's logits move when the others are replaced by noise, relative to their size."""
        raise NotImplementedError

    def probabilities(self, logits: Tensor) -> Tensor:
        """The softmax, at the temperature that validation found."""
        return (logits if self.calibration is None else logits / self.calibration.temperature).softmax(1)

    def norm_logs(self, batch: Any) -> dict[str, Tensor]:
        """Scalars that the norm has learned, by the tag under which to log them."""
        return {}

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        cross_entropy, accuracy, layer_kl, penalty = self.losses(self.as_batch(batch))
        kl = sum(layer_kl.values(), start=torch.zeros_like(cross_entropy))
        loss = cross_entropy + self.kl_weight * kl + penalty

        terms = {"train/loss": loss, "train/cross_entropy": cross_entropy, "train/accuracy": accuracy}
        if layer_kl:
            terms |= {"train/kl": kl} | {f"kl/{layer}": value for layer, value in layer_kl.items()}
        if isinstance(penalty, Tensor):
            terms["train/penalty"] = penalty
        self.loss_terms = {tag: value.detach() for tag, value in terms.items()}
        return loss

    def validation_step(self, batch: Any, batch_index: int) -> dict[str, Scores]:
        return {"scores": self.scores(self.as_batch(batch))}

    def test_step(self, batch: Any, batch_index: int) -> dict[str, Scores]:
        return self.validation_step(batch, batch_index)

    def configure_callbacks(self) -> list[pl.Callback]:
        """Those of `_callback_kinds` are added to whatever this returns."""
        return []

    def _callback_kinds(self) -> list[type[pl.Callback]]:
        return list(CALLBACKS)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimization.configure(self, self.network)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_FORMAT_KEY] = FORMAT
        checkpoint[ARCHITECTURE_KEY] = self.architecture
        if self.calibration is not None:
            checkpoint[CALIBRATION_KEY] = self.calibration._asdict()
        data: Any = None
        with suppress(RuntimeError):  # the model has no Trainer
            data = self.trainer.datamodule  # type: ignore[attr-defined]
        if hasattr(data, "source_images") and self.trainer.state.fn == "fit" and self.trainer.is_global_zero:
            images = data.source_images(MOST_SOURCE_IMAGES).to(self.device, self.dtype) / 255
            self.source = stored_source(self, checkpoint["state_dict"], images)
        if self.source is not None:
            checkpoint[SOURCE_KEY] = self.source

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(migrate_checkpoint(checkpoint))
        self.load_measurements(checkpoint)

    def load_measurements(self, checkpoint: dict[str, Any]) -> None:
        """Loads what a checkpoint holds about its weights, beside the weights themselves."""
        self.source = checkpoint.get(SOURCE_KEY)
        self.calibration = Calibration(**checkpoint[CALIBRATION_KEY]) if CALIBRATION_KEY in checkpoint else None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Like Lightning's, but reads only tensors and plain values, and neither downloads nor imports anything.

        If the model was trained with your own norm or backbone, pass it again as `norm=` or `backbone=`.
        """
        location = kwargs.get("map_location", args[0] if args else None)
        if location is None and not torch.cuda.is_available():  # the checkpoint may be from a GPU
            location = "cpu"
        weights_only = kwargs.setdefault("weights_only", True)
        checkpoint = torch.load(checkpoint_path, location, weights_only=weights_only is not False)
        torch.save(migrate_checkpoint(checkpoint), migrated := io.BytesIO())
        migrated.seek(0)
        try:
            with weights_from_checkpoint(checkpoint):
                # Lightning would import and call a function that the checkpoint names as its instantiator.
                return super().load_from_checkpoint(migrated, *args, **kwargs | {"_instantiator": None})
        except UnknownNameError as error:
            if error.argument in kwargs:  # the caller gave that name, not the checkpoint
                raise
            raise ConfigError(
                f"This checkpoint was trained with the {error.argument} {error.name}, which is not built in. Loading "
                f"a checkpoint never imports code, so import it yourself and pass it: "
                f"{cls.__name__}.load_from_checkpoint(path, {error.argument}=...)."
            ) from None


def _with_inherited_arguments(kind: type) -> inspect.Signature:
    """A constructor's signature for `help`, with the arguments that its `**kwargs` pass on, such as `norm` and `lr`."""
    arguments: dict[str, inspect.Parameter] = {}
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    for depth, constructor in enumerate(constructors):
        _self, *parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                passed_as = parameter.kind if depth == 0 else parameter.KEYWORD_ONLY
                arguments.setdefault(parameter.name, parameter.replace(kind=passed_as))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return inspect.Signature(list(arguments.values()))


def is_float16(device: torch.device) -> bool:
    """Whether autocast computes in float16, where gradients round to zero unless their loss was scaled."""
    return torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) is torch.float16


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators for this block only, so that its noise depends on neither rank nor earlier steps."""
    on_gpu = device.type in ("cuda", "mps")
    with torch.random.fork_rng([device], device_type=device.type) if on_gpu else torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
