"""Recognizes the batch norms of torch and of other libraries, and says which of them cannot be replaced."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

from mnorm.norms.core.base import Norm
from mnorm.norms.core.refreshing import RefreshHandle

TENSORS = ("weight", "bias", "running_mean", "running_var")
DEFAULT_EPS = 1e-5
_TORCH_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)
_TIMM_FORWARDS = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward", "FrozenBatchNormAct2d.forward")


def is_batch_norm(layer: nn.Module) -> bool:
    """Frozen batch norms have no common base class, so they are known by their running variance."""
    if isinstance(layer, Norm | RefreshHandle | _InstanceNorm):
        return False
    own_tensors = [*layer.named_buffers(recurse=False), *layer.named_parameters(recurse=False)]
    return isinstance(layer, _BatchNorm) or "running_var" in dict(own_tensors)


def is_fused(layer: nn.Module) -> bool:
    """Whether the layer is one of timm's, which end with their children `drop` and `act`."""
    forward = type(layer).forward
    return str(forward.__module__).startswith("timm.") and forward.__qualname__ in _TIMM_FORWARDS


def obstacle(layer: nn.Module) -> str | None:
    """Why a batch norm cannot be replaced and what to do about it, or None if it can be."""
    if isinstance(layer, torch.jit.ScriptModule):
        return "It is compiled to TorchScript. Convert the network before it is scripted."
    if isinstance(layer, LazyModuleMixin):
        return "It does not know its size yet. Call the network once before converting it."
    is_known = "forward" not in vars(layer) and (type(layer).forward in _TORCH_FORWARDS or is_fused(layer))
    if is_known or _acts_as_batch_norm(layer):
        return None
    return "Its own forward() would be lost. Rewrite it as a plain batch norm followed by whatever else it does."


def _acts_as_batch_norm(layer: nn.Module) -> bool:
    """Whether a copy with random weights computes batch norm on maps and nothing more, in both modes."""
    if any(name != "parametrizations" for name, _ in layer.named_children()):
        return False
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            trial = copy.deepcopy(layer).to("cpu", torch.float64)
            weight, bias, mean, var = (
                None if (tensor := getattr(trial, name, None)) is None else tensor.uniform_(0.5, 1.5)
                for name in TENSORS
            )
            channels = layer.num_features if var is None else len(var)
            maps = 100 * torch.randn(4, channels, 3, 5, dtype=torch.float64, device="cpu")  # type: ignore[call-overload]
            eps = getattr(layer, "eps", DEFAULT_EPS)
            by_batch = batch_norm(maps, None, None, weight, bias, training=True, eps=eps)
            by_running = by_batch if var is None else batch_norm(maps, mean, var, weight, bias, eps=eps)
            trial.eval()  # a frozen layer's own train() may return nothing
            at_test = trial.forward(maps.clone())
            trial.train()
            in_training = trial.forward(maps.clone())
            return _close(at_test, by_running) and (_close(in_training, by_batch) or _close(in_training, by_running))
    except Exception:  # a user's forward may raise anything
        return False


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-6, atol=1e-5)
