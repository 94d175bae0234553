"""`trainer.precision: auto`: training takes bfloat16 where that is faster, and scores stay in float32."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision, Precision

from mnorm.backbones.convnet import DESIGNS
from mnorm.config.settings import AUTO, FLOAT32, Config, is_plugin

BFLOAT16 = "bf16-mixed"
# In `python -m benchmarks.precision` these validate as well as in float32, and site_adaptation a little worse. MAML
# differentiates its gradients, whose rounding then counts twice.
TAKE_BFLOAT16 = ("domain_generalization", "protonet")
LEAST_IMAGE_SIZE = 64  # for the small convolutional networks. Below it, a step's time is not that of its arithmetic


class Float32Scores(MixedPrecision):
    """Mixed precision in training steps alone, so that scores agree with predictions and exports."""

    def val_step_context(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return nullcontext()

    test_step_context = predict_step_context = val_step_context  # type: ignore[assignment]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in it. Where torch only emulates it, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_units = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and has_units and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def gains_from_bfloat16(config: Config) -> bool:
    """A user's own algorithm, norm or backbone has not been shown to tolerate it."""
    backbone, has_weights = config.model.get("backbone"), config.model.get("pretrained") is not None
    if config.algorithm not in TAKE_BFLOAT16 or is_plugin(config.norm) or is_plugin(backbone):
        return False
    is_small = backbone in DESIGNS or (backbone is None and not has_weights and config.algorithm == "protonet")
    return not is_small or config.data.get("image_size", 0) >= LEAST_IMAGE_SIZE


def settle_precision(config: Config, trainer: Trainer) -> Config:
    """Gives the trainer its precision, and returns the config that says which.

    Until then, a trainer for `auto` has the default one, or the user's own plug-in.
    """
    device, settings = trainer.strategy.root_device, dict(config.trainer)
    if settings["precision"] == AUTO:
        if type(trainer.precision_plugin) is Precision and has_bfloat16(device) and gains_from_bfloat16(config):
            settings |= {"precision": BFLOAT16, "float32_scores": True}
        else:
            settings["precision"] = FLOAT32
    if settings.get("float32_scores") and settings["precision"] == BFLOAT16:
        trainer.strategy.precision_plugin = Float32Scores("bf16-mixed", device.type)
    return replace(config, trainer=settings)
