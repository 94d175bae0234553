"""The layers that conversion replaces: which they are, and what a norm takes over from them and their state dicts."""

import copy
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from mnorm.copying import Memo
from mnorm.errors import ConfigError
from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.base import BatchNormHandle, Norm
from mnorm.norms.registry import NormFactory

TENSORS = ("weight", "bias", "running_mean", "running_var")
DEFAULT_EPS = 1e-5
_TORCH_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)
_TIMM_FORWARDS = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward", "FrozenBatchNormAct2d.forward")


def is_batch_norm(layer: nn.Module) -> bool:
    """Frozen batch norms have no common base class, so they are known by their running variance."""
    if isinstance(layer, Norm | BatchNormHandle | _InstanceNorm):
        return False
    own_tensors = [*layer.named_buffers(recurse=False), *layer.named_parameters(recurse=False)]
    return isinstance(layer, _BatchNorm) or "running_var" in dict(own_tensors)


def is_fused(layer: nn.Module) -> bool:
    """Whether the layer is one of timm's, which end with their children `drop` and `act`."""
    forward = type(layer).forward
    return str(forward.__module__).startswith("timm.") and forward.__qualname__ in _TIMM_FORWARDS


def why_not_convertible(layer: nn.Module) -> str | None:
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
            channels: Any = layer.num_features if var is None else len(var)
            maps = 100 * torch.randn(4, channels, 3, 5, dtype=torch.float64, device="cpu")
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


def as_plain_batch_norm(layer: nn.Module, memo: Memo) -> nn.BatchNorm2d:
    """A BatchNorm2d with copies of the layer's tensors, which is what every norm is built from."""
    with torch.no_grad():
        tensors = {name: getattr(layer, name, None) for name in (*TENSORS, "num_batches_tracked")}
    weight, bias, mean, var, count = (copy.deepcopy(tensor, memo) for tensor in tensors.values())
    # As in torch, the statistics count if they are there, whatever `track_running_stats` says.
    has_statistics = mean is not None and var is not None
    channels: Any = len(var) if var is not None else layer.num_features
    eps, momentum = getattr(layer, "eps", DEFAULT_EPS), getattr(layer, "momentum", 0.1)
    plain = nn.BatchNorm2d(channels, eps, momentum, weight is not None, has_statistics)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and not isinstance(value, nn.Parameter):  # a frozen layer keeps them as buffers
            value = nn.Parameter(value, requires_grad=False)
        setattr(plain, name, value)
    if mean is not None and var is not None:
        plain.running_mean, plain.running_var = mean.detach(), var.detach()
        plain.num_batches_tracked = mean.new_zeros((), dtype=torch.long) if count is None else count
    return plain.train(layer.training)


def _computed_weights(layer: nn.Module) -> list[str]:
    """Which of γ and β a hook or a parametrization computes anew in each call."""
    return [
        name
        for name in ("weight", "bias")
        if isinstance(vars(layer).get(name), Tensor) or parametrize.is_parametrized(layer, name)
    ]


def carry_over(path: str, layer: nn.Module, norm: Norm, memo: Memo) -> None:
    """Gives `norm` what else `layer` has: fused activations, hooks, pruning, and tensors and attributes of its own."""
    if is_fused(layer):
        children = dict(layer.named_children())
        steps = [copy.deepcopy(children.get(name, nn.Identity()), memo) for name in ("drop", "act")]
        norm.fused = nn.Sequential(*steps)
        norm.fused.training = layer.training
    for name in _computed_weights(layer):
        if getattr(norm, name).shape != (norm.num_features,):
            raise ConfigError(
                f"The {name} of the layer {path!r} is pruned or parametrized, which this norm cannot keep. Make it "
                "permanent first, with torch's prune.remove or parametrize.remove_parametrizations."
            )
        if parametrize.is_parametrized(layer, name):
            parametrize.register_parametrization(norm, name, nn.Identity())
            parametrizations: Any = norm.parametrizations
            parametrizations[name] = copy.deepcopy(layer.get_submodule(f"parametrizations.{name}"), memo)
        else:
            delattr(norm, name)  # it comes back below, as the plain attribute that the hook sets
    saved = layer.state_dict()
    for name, buffer in layer.named_buffers(recurse=False):
        if not hasattr(norm, name):
            norm.register_buffer(name, copy.deepcopy(buffer, memo), persistent=name in saved)
    for name, value in chain(layer.named_parameters(recurse=False), vars(layer).items()):
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            # torch has no public way to list hooks. Those that the norm has registered itself come after the layer's.
            hooks: Any = copy.deepcopy(value, memo)
            existing = getattr(norm, name, None)
            if isinstance(existing, dict):
                hooks = hooks | existing
            setattr(norm, name, existing if hooks is None else hooks)
        elif not hasattr(norm, name):
            setattr(norm, name, copy.deepcopy(value, memo))


def complete_original_state(
    state: dict[str, Any], prefix: str, network: nn.Module, norm: NormFactory, added_keys: Collection[str]
) -> None:
    """If `state` is the original's, makes it the converted network's, in place. What the norms have learned stays."""
    if any(prefix + key in state for key in added_keys):
        return
    layers = {
        f"{prefix}{path}." if path else prefix: layer
        for path, layer in network.named_modules(remove_duplicate=False)
        if isinstance(layer, Norm)
    }
    current = network.state_dict(prefix=prefix)
    for at, layer in layers.items():
        for key in [key for key in state if key.startswith(f"{at}act.")]:  # timm's fused activation may have weights
            state[f"{at}fused.1.{key.removeprefix(f'{at}act.')}"] = state.pop(key)
        plain = nn.BatchNorm2d(layer.num_features, layer.eps, layer.momentum)
        given = {name: state[at + name] for name in plain.state_dict() if at + name in state}
        if "running_var" not in given or given["running_var"].shape != (layer.num_features,):
            continue  # torch reports it, if the layer needs them
        plain.to(given["running_var"]).load_state_dict(given, strict=False)
        # A norm may reshape these tensors, or derive buffers from them, so it is built anew.
        with torch.random.fork_rng(devices=[]):
            fresh = norm(plain) if isinstance(layer, norm.kind) else AnchoredNorm(plain, "example")
        buffers = dict(fresh.named_buffers())
        for name, value in fresh.state_dict().items():
            is_derived = (at + name).removeprefix(prefix) in added_keys or name == "num_batches_tracked"
            if name in given or (name in buffers and is_derived):
                state[at + name] = value
    for key in added_keys:
        state.setdefault(prefix + key, current[prefix + key])
