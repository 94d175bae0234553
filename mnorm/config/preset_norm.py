"""A preset whose norm is a baseline also holds MetaNorm's settings, since its released form took MetaNorm's flags."""

from jsonargparse import Namespace

from mnorm.config.request import Layer, Request
from mnorm.config.roles import setting
from mnorm.config.settings import flatten

# Those baselines, each with the keys that it shares with MetaNorm or that are its own options.
OWN_KEYS = {"frozen": (), "instcal": ("model.hypernet_lr", "model.norm_options.base")}


def settle_presets_norm(model: Namespace, layers: list[Layer], request: Request) -> None:
    """Chooses MetaNorm if one of its settings is given. Then drops the preset's settings for the other norm."""
    presets = [flatten(layer.settings) for layer in layers if layer.preset]
    of_preset = {key: value for settings in presets for key, value in settings.items()}
    if (baseline := of_preset.get("model.norm", "")) not in OWN_KEYS:
        return
    given = {key for layer in layers if not layer.preset for key in flatten(layer.settings)}
    given |= {flag.removeprefix("--").partition("=")[0] for flag in request.flags if flag.startswith("--")}
    has_chosen = "model.norm" in given or model.norm != baseline
    if not has_chosen and any(map(_is_of_metanorm, given.difference(OWN_KEYS[baseline]))):
        model.norm = "metanorm"

    if model.norm == baseline:
        options = (model.norm_options or {}).items()
        model.norm_options = {k: v for k, v in options if of_preset.get(f"model.norm_options.{k}") != v} or None
    elif model.norm == "metanorm" and "model.hypernet_lr" not in given:
        for settings in presets:
            if settings.get("model.norm") != baseline:
                model.hypernet_lr = settings.get("model.hypernet_lr", model.hypernet_lr)


def _is_of_metanorm(key: str) -> bool:
    return setting(key).needs_kl or key.startswith("model.norm_options")
