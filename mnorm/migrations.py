"""Brings stored files to the current format when they are read. No other module knows of earlier formats."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mnorm.errors import ConfigError

FORMAT = 3  # of configs, sweeps, checkpoints, results and exports
CHECKPOINT_FORMAT_KEY = "mnorm_format_version"
STATE_KEYS = {"state_dict", "unaveraged_state_dict", "current_model_state"}  # of a checkpoint

Stored = dict[str, Any]


def _checked(what: object, version: Any) -> int:
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ConfigError(f"{what} has format version {version!r}, and this mnorm reads up to {FORMAT}. Upgrade it.")
    return version


def migrate_checkpoint(checkpoint: Stored, what: object = "The checkpoint") -> Stored:
    """The parameters keep their order, so the optimizer's state fits as it is."""
    version = _checked(what, checkpoint.get(CHECKPOINT_FORMAT_KEY))
    if version == FORMAT:
        return checkpoint
    if version == 1:
        _weights_to_format_2(checkpoint)
    for key in checkpoint.keys() & STATE_KEYS:
        _move_into_forms(checkpoint[key])
    _model_to_format_3(checkpoint.get("hyper_parameters", {}))
    if record := checkpoint.get("mnorm_run"):  # a user's own Trainer writes none
        record["callbacks"] = record.get("callbacks") or []  # the first release did not record them
        _migrate_run(record["config"], record["protocol"], version)
    return checkpoint | {CHECKPOINT_FORMAT_KEY: FORMAT}


def migrate_results(results: Stored, what: object) -> Stored:
    version = _checked(what, results["format_version"])
    if version == 1:
        _scores_to_format_2(results)
    _migrate_run(results["config"], results["protocol"], version)
    return results | {"format_version": FORMAT}


def migrate_config(config: Stored, what: object) -> Stored:
    """A config or a sweep. Those that mnorm wrote name their format. One that names none is read as today's."""
    version = _checked(what, config.pop("format_version", FORMAT))
    if version == 1:
        _name_the_form(config)
    if version < 3:
        _settings_to_format_3(config)
    return config


def migrate_run_config(config: Stored, what: object) -> Stored:
    """The config.yaml of a started run, which also keeps its own way to read and split the data."""
    _migrate_run(config, None, _checked(what, config.pop("format_version", 1)))
    return config


def _migrate_run(config: Stored, protocol: Stored | None, version: int) -> None:
    if version == 1:
        _name_the_form(config)
        _model_to_format_2(config["model"])
        _data_to_format_2(config, protocol)
    if version < 3:
        _settings_to_format_3(config)
        data = config.get("data") or {}
        if data.keys() & {"literal", "site_images"}:  # the user's own images, or sites
            data["rules_version"] = 1


def _name_the_form(config: Stored) -> None:
    """Format 1 chose MetaNorm's gated form by an option. A plug-in's options are its own."""
    model = config.get("model") or {}
    if model.get("norm") == "metanorm" and (model.get("norm_options") or {}).pop("gated", False):
        model["norm"] = "metanorm_gated"


def _settings_to_format_3(config: Stored) -> None:
    _model_to_format_3(config.get("model") or {})
    (config.get("data") or {}).pop("upright", None)
    if isinstance(config.get("trainer"), dict):  # the default was float32, and went unsaid
        config["trainer"].setdefault("precision", "32-true")


def _model_to_format_3(model: Stored) -> None:
    """Two switches are gone that only repeated earlier training. The paper's form was read per position."""
    model.pop("torch_dropout", None)
    if str(model.get("norm")).startswith("metanorm") and model.get("norm_options"):
        model["norm_options"] = {name: value for name, value in model["norm_options"].items() if name != "lagged"}
    if model.get("norm") == "metanorm_direct":
        model["norm_options"] = (model.get("norm_options") or {}) | {"per_position": True}


# In formats 1 and 2, a MetaNorm layer held its hypernetworks itself. Each pattern gives its key in the layer's form.
_IN_FORMS = re.compile(r"hypernetwork\.(gate|first\.\w+|last\.\w+)|((?:f_mu|f_sigma|hypernetwork)\..+|gate|source_\w+)")

_MARKS_OF_FORMS = ("f_sigma.second.weight", "hypernetwork.gate", "source_batches")


def _move_into_forms(state: Stored) -> None:
    """Changes the keys of a state dict in place. They say themselves whether they need it."""
    for layer in [key.removesuffix("running_var") for key in state if str(key).endswith("running_var")]:
        keys = [key for key in state if str(key).startswith(layer)]
        if not any(f"{layer}{name}" in state for name in _MARKS_OF_FORMS):  # a plug-in's keys are its own
            continue
        for found in filter(None, (_IN_FORMS.fullmatch(key.removeprefix(layer)) for key in keys)):
            state[f"{layer}form.{found[1] or found[2]}"] = state.pop(layer + found[0])
        # The paper's form had as many outputs as inputs. The pooled form has 16 inputs and one output.
        if f"{layer}f_mu.last.weight" in keys:
            first, last = (state[f"{layer}form.f_mu.{name}.weight"] for name in ("first", "last"))
            if first.shape[1] == last.shape[0]:
                state[f"{layer}form.per_position"] = first.new_ones(())


def migrate_state(state: Stored) -> None:
    """A state dict of any format, from a file that may not say which. Changes it in place."""
    _migrate_counts(state)
    _move_into_forms(state)


# Results

# In format 1, several ranks gave the weights of one only with these norms.
RANK_INDEPENDENT_NORMS = (
    "frozen",
    "metabn",
    "tasknorm_i",
    "tasknorm_l",
    "in",
    "ln",
    "gn",
    "rn",
    "dsbn",
    "dson",
    "native",
)


def _scores_to_format_2(results: Stored) -> None:
    """Changes the contents of results.json in place, but for its config and protocol."""
    ways, model = results["protocol"].get("ways"), results["config"]["model"]
    results["chance"] = 1 / ways if ways else None
    is_pretrained_metanorm = model["norm"].startswith("metanorm") and model.get("pretrained") is not None
    is_independent = is_pretrained_metanorm or model["norm"] in RANK_INDEPENDENT_NORMS
    results["ranks"] = 1 if is_independent else results["hardware"]["devices"]


# Data

IGNORED_BY_FIRST_RELEASE = ("*.jpe", "*.mpo", "*.heif", "*.hif", "*.jp2", "*.pbm", "*.pnm")


def _data_to_format_2(config: Stored, protocol: Stored | None) -> None:
    """Changes a run's config in place. A run's config.yaml comes without a protocol."""
    data = config.get("data")
    if not isinstance(data, dict) or "eval_seed" not in data:  # a user's data module may take none of these
        return
    data["keep_apart"] = False
    is_torch_dataset = "dataset_options" in data or not data.keys() & {"root", "images_per_class"}
    if "split_folders" in data or is_torch_dataset:
        data["literal"] = True
    is_first_release = "bit_depth" not in data if protocol is None else "split_fingerprint" not in protocol
    if is_first_release and "split_folders" in data:
        data["ignore"] = list(IGNORED_BY_FIRST_RELEASE)
    if is_first_release and protocol and protocol.get("skipped_images"):  # some of them can be decoded now
        data["skip_images"] = protocol["skipped_images"]


# The model and its weights

_WRAPPED = "backbone."  # format 1 kept a converted network inside a wrapper, under this name
_WITHOUT_A_FLAG = ("metanorm_direct", "mixstyle", "dsu", "instcal", "iabn")  # these had no buffer `from_scratch`


def _weights_to_format_2(checkpoint: Stored) -> None:
    """Changes the state dicts and `hyper_parameters` in place."""
    arguments = checkpoint.get("hyper_parameters", {})
    options = dict(arguments.get("norm_options") or {})
    if arguments.get("norm") == "metanorm" and options.pop("gated", False):
        arguments["norm"] = "metanorm_gated"
    for key in checkpoint.keys() & STATE_KEYS:
        state = checkpoint[key]
        state.pop("all_batch_norms_converted", None)
        for prefix in ("network.", "set_encoder."):
            _unwrap(state, prefix)
        if arguments.get("norm") in _WITHOUT_A_FLAG:
            _add_flags(state)
    if arguments:
        arguments["norm_options"] = options
        _model_to_format_2(arguments)


def _model_to_format_2(model: Stored) -> None:
    """Gives a started run's `model` settings, in place, the options under which its weights load."""
    options = dict(model.get("norm_options") or {})
    # The first release, which had no `average_decay`, converted only BatchNorm2d. These networks have no other kind.
    architecture = model.get("backbone") or str(model.get("pretrained")).partition("timm/")[2] or "conv4"
    if "average_decay" not in model and not architecture.startswith(("conv4", "conv5", "resnet")):
        model["norm_options"] = options | {"only_2d": True}
    elif "." in str(model.get("backbone")):  # a user's network, whose odd layers were left with a warning
        model["norm_options"] = options | {"only_convertible": True}


def migrate_network_state(state: Stored, prefix: str, own_keys: Collection[str]) -> bool:
    """Changes the keys under `prefix` in place, if a converted network saved them in an earlier format.

    Says whether that was format 1. A user's own loop saves no format number, and a network may have a child named
    `backbone`, so the keys decide.
    """
    keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    fit_unwrapped = sum(key.startswith(_WRAPPED) and key.removeprefix(_WRAPPED) in own_keys for key in keys)
    is_wrapped = fit_unwrapped > sum(key in own_keys for key in keys)
    if is_wrapped:
        _unwrap(state, prefix)
    _move_into_forms(state)
    return is_wrapped


def _unwrap(state: Stored, prefix: str) -> None:
    inner = prefix + _WRAPPED
    for table in (state, getattr(state, "_metadata", {})):  # the second has the layers' versions, by their paths
        dot = "" if table is state else "."
        moved = {key + dot: table.pop(key) for key in list(table) if (key + dot).startswith(inner)}
        table.update({(prefix + key.removeprefix(inner)).removesuffix(dot): value for key, value in moved.items()})
    _migrate_counts(state)


def _migrate_counts(state: Stored) -> None:
    """In format 1, a layer that began from scratch saved its count of n batches as −1 − n. Changes it in place."""
    for key, count in list(state.items()):
        if str(key).endswith("num_batches_tracked") and count.ndim == 0 and count < 0:
            layer = key.removesuffix("num_batches_tracked")
            state[key], state[f"{layer}from_scratch"] = -1 - count, state[f"{layer}running_var"].new_ones(())


def _add_flags(state: Stored) -> None:
    for key, var in list(state.items()):
        if key.startswith("network.") and key.endswith(".running_var"):
            layer = key.removesuffix("running_var")
            is_new = bool((var == 1).all() and (state[f"{layer}running_mean"] == 0).all())
            state.setdefault(f"{layer}from_scratch", var.new_tensor(float(is_new)))


def read_pickled_networks(path: str | Path) -> Any:
    """What `torch.save` wrote, with each whole converted network of an earlier release replaced by its state dict.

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
