"""Format 1 to 2: the cells of a sweep that was begun in format 1, where `metanorm` meant the preset's own form."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

GATED_PRESETS = re.compile(
    r"(pacs_metanorm(_short)?|officehome_metanorm|folder_domains|generated_fewshot|miniimagenet_protonet_(short|tuned))"
    r"\.yaml"
)


def format_1_models(sweep_dir: Path, remember: bool) -> dict[str, dict[str, Any]]:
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
    settings: dict[str, Any],
    files: list[tuple[str | None, dict[str, Any]]],
    models: dict[str, dict[str, Any]],
    siblings: dict[str, dict[str, Any]],
    sweep_file: Path,
) -> tuple[str, dict[str, Any]]:
    """The folder that the cell had, and the settings that it needs to be the run that it was.

    Args:
        files: The cell's config and its bases, the base first: each one's name if it is a preset, and its settings.
        models: From `format_1_models`.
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


def _was_gated(files: list[tuple[str | None, dict[str, Any]]]) -> bool:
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
