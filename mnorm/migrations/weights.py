"""Format 1 to 2: the weights and the model's arguments."""

import pickle
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_WRAPPED = "backbone."  # format 1 kept a converted network inside a wrapper, under this name
_WITHOUT_A_FLAG = ("metanorm_direct", "mixstyle", "dsu", "instcal", "iabn")  # these had no buffer `from_scratch`


def migrate_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1 -> one whose state dicts and `hyper_parameters` are of format 2.

    The parameters are in the same order, so the optimizer's state fits as it is.
    """
    arguments = checkpoint.get("hyper_parameters", {})
    options = dict(arguments.get("norm_options") or {})
    if arguments.get("norm") == "metanorm" and options.pop("gated", False):
        arguments["norm"] = "metanorm_gated"
    for key in checkpoint.keys() & {"state_dict", "unaveraged_state_dict", "current_model_state"}:
        state = checkpoint[key]
        state.pop("all_batch_norms_converted", None)
        for prefix in ("network.", "set_encoder."):
            _unwrap(state, prefix)
        if arguments.get("norm") in _WITHOUT_A_FLAG:
            _add_flags(state)
    if arguments:
        arguments["norm_options"] = options
        migrate_model(arguments, episodes=None)
    return checkpoint


def migrate_model(model: dict[str, Any], episodes: int | None) -> None:
    """Gives a started run's `model` settings, in place, the norm options under which it trains as it did.

    Args:
        episodes: The run's batch size, if that is known.
    """
    options = dict(model.get("norm_options") or {})
    # From scratch, MetaNorm trained with its running moments. A single task's support set is treated as it was.
    in_tasks = "query_mode" in model and options.get("scope") != "example"
    has_changed = {
        "metanorm": not in_tasks,
        "metanorm_direct": not in_tasks,
        "metanorm_gated": not in_tasks or episodes != 1,
    }
    if has_changed.get(model.get("norm", "")) and model.get("pretrained") is None:
        model["norm_options"] = options = options | {"lagged": True}
    # The first release, which had no `average_decay`, converted only BatchNorm2d. These networks have no other kind.
    architecture = model.get("backbone") or str(model.get("pretrained")).partition("timm/")[2] or "conv4"
    if "average_decay" not in model and not architecture.startswith(("conv4", "conv5", "resnet")):
        model["norm_options"] = options | {"only_2d": True}
    elif "." in str(model.get("backbone")):  # a user's network, whose odd layers were left with a warning
        model["norm_options"] = options | {"only_convertible": True}


def migrate_network_state(state: dict[str, Any], prefix: str, own_keys: Collection[str]) -> bool:
    """Changes the keys under `prefix` in place, if a converted network saved them in format 1. Says whether it did.

    A user's own loop saves no format number, and a network may have a child named `backbone`, so the keys decide.
    """
    keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    fit_unwrapped = sum(key.startswith(_WRAPPED) and key.removeprefix(_WRAPPED) in own_keys for key in keys)
    if fit_unwrapped <= sum(key in own_keys for key in keys):
        return False
    _unwrap(state, prefix)
    return True


def _unwrap(state: dict[str, Any], prefix: str) -> None:
    inner = prefix + _WRAPPED
    for table in (state, getattr(state, "_metadata", {})):  # the second has the layers' versions, by their paths
        dot = "" if table is state else "."
        moved = {key + dot: table.pop(key) for key in list(table) if (key + dot).startswith(inner)}
        table.update({(prefix + key.removeprefix(inner)).removesuffix(dot): value for key, value in moved.items()})
    migrate_counts(state)


def migrate_counts(state: dict[str, Any]) -> None:
    """In format 1, a layer that began from scratch saved its count of n batches as −1 − n. Changes it in place."""
    for key, count in list(state.items()):
        if str(key).endswith("num_batches_tracked") and count.ndim == 0 and count < 0:
            layer = key.removesuffix("num_batches_tracked")
            state[key], state[f"{layer}from_scratch"] = -1 - count, state[f"{layer}running_var"].new_ones(())


def _add_flags(state: dict[str, Any]) -> None:
    for key, var in list(state.items()):
        if key.startswith("network.") and key.endswith(".running_var"):
            layer = key.removesuffix("running_var")
            is_new = bool((var == 1).all() and (state[f"{layer}running_mean"] == 0).all())
            state.setdefault(f"{layer}from_scratch", var.new_tensor(float(is_new)))


def read_pickled_networks(path: str | Path) -> Any:
    """What `torch.save` wrote, with each whole converted network of format 1 replaced by its state dict.

    Convert the original network again, and load that state dict. No class that the file names is imported.
    """
    import torch

    reader = SimpleNamespace(__name__="pickle", Unpickler=_InertUnpickler)
    return _as_state_dicts(torch.load(path, "cpu", pickle_module=reader, weights_only=False))


class _Inert(dict[Any, Any]):
    """Takes the place of any object, and holds its attributes."""

    def __init__(self, *args: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_tensor = module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter")
        if is_tensor or (name == "set" and module in ("builtins", "__builtin__")):
            return super().find_class(module, name)
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert


def _as_state_dicts(value: Any) -> Any:
    if isinstance(value, _Inert) and "_modules" in value:
        tensors = value["_parameters"] | value["_buffers"]
        unsaved = value["_non_persistent_buffers_set"]
        state = {
            name: tensor.detach() for name, tensor in tensors.items() if tensor is not None and name not in unsaved
        }
        for name, child in value["_modules"].items():
            state |= {f"{name}.{key}": tensor for key, tensor in (_as_state_dicts(child) or {}).items()}
        return state
    if isinstance(value, dict) and not isinstance(value, _Inert):
        return {key: _as_state_dicts(inner) for key, inner in value.items()}
    return [_as_state_dicts(inner) for inner in value] if isinstance(value, list | tuple) else value
