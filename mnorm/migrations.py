"""Brings stored files from format 1 to 2 when they are read. No other module knows of earlier formats."""

import copy
import json
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from mnorm.errors import ConfigError

FORMAT = 2  # of configs, sweeps, checkpoints, results and exports
CHECKPOINT_FORMAT_KEY = "mnorm_format_version"

Stored = dict[str, Any]


def is_format_1(what: object, version: Any) -> bool:
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ConfigError(f"{what} has format version {version!r}, and this mnorm reads up to {FORMAT}. Upgrade it.")
    return version == 1


def migrate_checkpoint(checkpoint: Stored, what: object = "The checkpoint") -> Stored:
    if not is_format_1(what, checkpoint.get(CHECKPOINT_FORMAT_KEY)):
        return checkpoint
    checkpoint = migrate_weights(checkpoint)
    if record := checkpoint.get("mnorm_run"):  # a user's own Trainer writes none
        migrate_record(checkpoint)
        _migrate_run(record["config"], record["protocol"])
    return checkpoint | {CHECKPOINT_FORMAT_KEY: FORMAT}


def migrate_results(results: Stored, what: object) -> Stored:
    if is_format_1(what, results["format_version"]):
        migrate_scores(results)
        _migrate_run(results["config"], results["protocol"])
    return results | {"format_version": FORMAT}


def migrate_config(config: Stored, what: object) -> Stored:
    """A config or a sweep. One that was written by hand may name no format, and then may be of either."""
    if is_format_1(what, config.pop("format_version", 1)):
        _name_the_form(config)
        for axis in config["grid"].values() if isinstance(config.get("grid"), dict) else ():
            for option in axis.values() if isinstance(axis, dict) else ():
                if isinstance(option, dict):
                    _name_the_form(option)
    return config


def migrate_run_config(config: Stored, what: object) -> Stored:
    """The config.yaml of a started run, which also keeps its own way to read and split the data."""
    if is_format_1(what, config.pop("format_version", 1)):
        _migrate_run(config, None)
    return config


def _migrate_run(config: Stored, protocol: Stored | None) -> None:
    _name_the_form(config)
    migrate_model(config["model"], config["data"].get("batch_size"))
    migrate_data(config, protocol)


def _name_the_form(config: Stored) -> None:
    """Format 1 chose MetaNorm's gated form by an option, and MetaNorm for one's own episodes by a preset."""
    for key in ("extends", "config"):
        if isinstance(name := config.get(key), str) and re.fullmatch(r"folder_fewshot\w*_cosine(\.yaml)?", name):
            config[key] = name.replace("_cosine", "")
            _put(config, "model.norm", _take(config, "model.norm") or "metanorm")
    is_metanorm = _take(copy.deepcopy(config), "model.norm") in (None, "metanorm")  # a plug-in's options are its own
    if is_metanorm and (gated := _take(config, "model.norm_options.gated")) is not None:
        _take(config, "model.norm")
        _put(config, "model.norm", "metanorm_gated" if gated else "metanorm")


def _take(settings: Stored, key: str) -> Any:
    """Removes a dotted key, however it is nested, and returns its value."""
    for name, value in settings.items():
        if name == key:
            return settings.pop(name)
        is_above = key.startswith(f"{name}.") and isinstance(value, dict)
        if is_above and (found := _take(value, key.removeprefix(f"{name}."))) is not None:
            return found
    return None


def _put(settings: Stored, key: str, value: Any) -> None:
    section, name = key.split(".")
    if isinstance(settings.get(section), dict):
        settings[section] = {name: value} | settings[section]
    else:
        settings[key] = value


# A run's record and results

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


def migrate_record(checkpoint: Stored) -> None:
    """Changes the checkpoint's `mnorm_run` in place, but for its config and protocol."""
    record = checkpoint["mnorm_run"]
    record["callbacks"] = record.get("callbacks") or []  # the first release did not record them


def migrate_scores(results: Stored) -> None:
    """Changes the contents of results.json in place, but for its config and protocol."""
    ways, model = results["protocol"].get("ways"), results["config"]["model"]
    results["chance"] = 1 / ways if ways else None
    is_pretrained_metanorm = model["norm"].startswith("metanorm") and model.get("pretrained") is not None
    is_independent = is_pretrained_metanorm or model["norm"] in RANK_INDEPENDENT_NORMS
    results["ranks"] = 1 if is_independent else results["hardware"]["devices"]


# Data

IGNORED_BY_FIRST_RELEASE = ("*.jpe", "*.mpo", "*.heif", "*.hif", "*.jp2", "*.pbm", "*.pnm")


def migrate_data(config: Stored, protocol: Stored | None) -> None:
    """Changes a run's config in place. A run's config.yaml comes without a protocol."""
    data = config.get("data")
    if not isinstance(data, dict) or "eval_seed" not in data:  # a user's data module may take none of these
        return
    data["keep_apart"] = False
    if "train_max_ways" in data:  # Meta-Dataset
        data["upright"] = True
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


def migrate_weights(checkpoint: Stored) -> Stored:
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


def migrate_model(model: Stored, episodes: int | None) -> None:
    """Gives a started run's `model` settings, in place, the options under which it trains as it did.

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
    if model.get("backbone") in ("conv4_versa", "conv5_versa"):
        model["torch_dropout"] = True
    # The first release, which had no `average_decay`, converted only BatchNorm2d. These networks have no other kind.
    architecture = model.get("backbone") or str(model.get("pretrained")).partition("timm/")[2] or "conv4"
    if "average_decay" not in model and not architecture.startswith(("conv4", "conv5", "resnet")):
        model["norm_options"] = options | {"only_2d": True}
    elif "." in str(model.get("backbone")):  # a user's network, whose odd layers were left with a warning
        model["norm_options"] = options | {"only_convertible": True}


def migrate_network_state(state: Stored, prefix: str, own_keys: Collection[str]) -> bool:
    """Changes the keys under `prefix` in place, if a converted network saved them in format 1. Says whether it did.

    A user's own loop saves no format number, and a network may have a child named `backbone`, so the keys decide.
    """
    keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    fit_unwrapped = sum(key.startswith(_WRAPPED) and key.removeprefix(_WRAPPED) in own_keys for key in keys)
    if fit_unwrapped <= sum(key in own_keys for key in keys):
        return False
    _unwrap(state, prefix)
    return True


def _unwrap(state: Stored, prefix: str) -> None:
    inner = prefix + _WRAPPED
    for table in (state, getattr(state, "_metadata", {})):  # the second has the layers' versions, by their paths
        dot = "" if table is state else "."
        moved = {key + dot: table.pop(key) for key in list(table) if (key + dot).startswith(inner)}
        table.update({(prefix + key.removeprefix(inner)).removesuffix(dot): value for key, value in moved.items()})
    migrate_counts(state)


def migrate_counts(state: Stored) -> None:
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


# A sweep that was begun in format 1, where `metanorm` meant the preset's own form

GATED_PRESETS = re.compile(
    r"(pacs_metanorm(_short)?|officehome_metanorm|folder_domains|generated_fewshot|miniimagenet_protonet_(short|tuned))"
    r"\.yaml"
)


def stored_models(sweep_dir: Path, remember: bool) -> dict[str, Stored]:
    """The `model` settings of each cell that was started in format 1. Resuming one rewrites its config.yaml."""
    memory = sweep_dir / ".format_1.json"
    with suppress(OSError, ValueError):
        return dict(json.loads(memory.read_bytes()))
    models = {}
    for path in sorted(sweep_dir.glob("*/config.yaml")):
        with suppress(OSError, yaml.YAMLError, KeyError):  # its own cell reports a damaged file
            if (text := path.read_bytes()).startswith(b"format_version: 1"):
                models[path.parent.name] = yaml.safe_load(text)["model"]
    if models and remember:
        with suppress(OSError):
            (partial := memory.with_suffix(f".{os.getpid()}")).write_text(json.dumps(models))
            partial.replace(memory)
    return models


def migrate_cell(
    name: str,
    settings: Stored,
    files: list[tuple[str | None, Stored]],
    models: dict[str, Stored],
    siblings: dict[str, Stored],
    sweep_file: Path,
) -> tuple[str, Stored]:
    """The folder that the cell had, and the settings that it needs to be the run that it was.

    Args:
        files: The cell's config and its bases, the base first: each one's name if it is a preset, and its settings.
        models: From `stored_models`.
        siblings: By folder, the settings of the started cells that have the same config.
    """
    if not models or settings.get("model.norm") not in ("metanorm", "metanorm_gated"):
        return name, {}
    # The first release had no gated form, nor this key. A file that names the option has chosen its forms itself.
    was_gated = any("average_decay" in model for model in models.values()) and _was_gated(files)
    was_gated &= not re.search(rb"\bgated\W*:\s*(false|no|off)\b", sweep_file.read_bytes(), re.IGNORECASE)
    if was_gated:
        name = name.replace("metanorm_gated", "metanorm")  # as the shipped sweeps called it
    if name in models:
        was_gated = bool((models[name].get("norm_options") or {}).get("gated"))
    changes = {"model.norm": "metanorm_gated"} if was_gated else {}
    # A preset's settings for MetaNorm reached every norm, so any started cell shows them.
    for key in ("kl_weight", "hypernet_lr"):
        shown = [models[other][key] for other, own in siblings.items() if other in models and f"model.{key}" not in own]
        if shown and name not in models and f"model.{key}" not in settings:
            changes[f"model.{key}"] = shown[0]
    return name, changes


def _was_gated(files: list[tuple[str | None, Stored]]) -> bool:
    """A file's norm_options replaced those of its base."""
    is_gated = False
    for preset, settings in files:
        if preset is not None:
            is_gated = bool(GATED_PRESETS.fullmatch(preset))
        elif any(key.startswith("model.norm") for key in settings):
            has_options = any(key.startswith("model.norm_options") for key in settings)
            norm = settings.get("model.norm", "metanorm")
            is_gated = norm == "metanorm_gated" or (is_gated and norm == "metanorm" and not has_options)
    return is_gated
