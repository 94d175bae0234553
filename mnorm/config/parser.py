"""Parses a request into a typed, checked config, with Lightning's parser for the classes that it names."""

import difflib
import inspect
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace, set_dumper
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser

from data_modules.pairings import TORCH_DATA_MODULES
from data_modules.storage.hub import is_hub_name
from mnorm.config.components import Components
from mnorm.config.files import check_yaml_size, read_value
from mnorm.config.naming import trained_weights_digest
from mnorm.config.request import OPTIONS, Assignment, Layer, Request, argument_of, as_text, plain
from mnorm.config.roles import KeyRole, rules_for
from mnorm.config.settings import AUTO, FLOAT32, Config, is_plugin
from mnorm.config.trainer_settings import (
    PRECISIONS,
    SHORT_PRECISIONS,
    TRAINER_DEFAULTS,
    UNSUPPORTED,
    check_trainer_settings,
)
from mnorm.errors import ConfigError, check_choice, check_count, check_number, one_line
from mnorm.norms import CHOICES, NormFactory

# A class's default may be an Enum, as Timer's is, which jsonargparse's own dumper fails on.
set_dumper("plain_yaml", lambda values: yaml.safe_dump(plain(values), sort_keys=False))


@dataclass(frozen=True)
class ParsedConfig:
    """A config, with the classes that it names and the request that it came from.

    Attributes:
        kept: The settings of a started run that a new run would get differently, since its preset has changed.
    """

    config: Config
    components: Components
    request: Request
    kept: dict[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        """Refuses settings that could not work with any data, on any machine."""
        norm = self.request.plugins.load("model.norm", self.config.norm)
        self.request.plugins.load("model.backbone", self.config.model["backbone"])
        factory = NormFactory(norm, **(self.config.model.get("norm_options") or {}))
        self.components.algorithm.check_pairing(factory, self.components.data_module.setting)
        check_trainer_settings(self.config.trainer)

    def may_change_at_test(self, key: str) -> bool:
        return rules_for(key).role is KeyRole.TEST or key in [
            f"model.{k}" for k in self.components.algorithm.test_options
        ]

    def with_defaults(self, saved: Config, source: Path) -> Config:
        """A stored config, ready to compare with this one: checked, and with the defaults of keys added since."""
        if (saved.algorithm, saved.dataset) != (self.config.algorithm, self.config.dataset):
            return saved  # it differs anyway, and its classes need not be imported to say so
        return parse_test(Request(self.request.plugins), saved, source).config

    def weights_digest(self) -> str | None:
        """The hash of the weights of a trained network that was passed in Python as the backbone."""
        return trained_weights_digest(self.request.plugins.load("model.backbone", self.config.model["backbone"]))

    def trainer_arguments(self) -> dict[str, Any]:
        """The trainer's settings, with the callbacks, loggers and strategies that they name built."""
        parser, settings = _trainer_parser(), self.config.as_dict()["trainer"]
        settings.pop("float32_scores", None)  # it and `auto` are left to `settle_precision`
        if settings["precision"] in (AUTO, FLOAT32):
            del settings["precision"]
        try:
            built = parser.instantiate(parser.parse_object({"trainer": settings}))
        except Exception as error:  # a constructor can fail in any way, most often for want of a package
            raise ConfigError(f"One of the trainer's classes cannot be built: {_cause(error)}") from error
        return dict(vars(built.trainer)) | self.request.trainer_objects

    def help(self) -> str:
        return _parser_for(self.components, for_help=True).format_help()


def parse(request: Request) -> ParsedConfig:
    """The config of a new run: the defaults, then the request's merged settings."""
    latest = request.latest()
    for key in ("algorithm", "dataset"):
        if latest.get(key) is None:
            raise ConfigError(f"No {key} is set. Start from a preset with --config; `mnorm list` shows them.")
    components = Components.load(latest["algorithm"], latest["dataset"], "data.target" in latest, request.plugins)
    parser = _parser_for(components)
    takes = {"algorithm", "dataset", *map(argument_of, parser.get_defaults().keys())}

    own_defaults = {f"model.{name}": _own_default(components.algorithm, name) for name in ("norm", "backbone")}
    defaults = {key: request.plugins.add(key, value) for key, value in own_defaults.items()}
    assignments = [Assignment(key, value, "the algorithm") for key, value in defaults.items()]
    assignments += request.merge((defaults | latest)["model.norm"], takes)
    _check_keys(assignments, takes)
    _check_by_norm(request, takes)

    values = _typed(parser, [a for a in assignments if argument_of(a.key) not in ("algorithm", "dataset", *OPTIONS)])
    for key in takes.intersection(OPTIONS):
        section, name = key.split(".")
        values[section][name] = _options(key, values[section][name], assignments)
    names = {"algorithm": latest["algorithm"], "dataset": latest["dataset"], "preset": request.preset()}
    return ParsedConfig(_as_config(names | values), components, request)


def parse_test(request: Request, saved: Config, source: Path) -> ParsedConfig:
    """A stored config with the request's changes."""
    parsed = parse(replace(request, layers=[Layer.stored(saved, source), *request.layers]))
    return replace(parsed, config=replace(parsed.config.with_precision_of(saved), preset=saved.preset), request=request)


def parse_resume(request: Request, saved: Config, source: Path) -> ParsedConfig:
    """The config that a request asks of a started run. The caller refuses it if it differs from the stored one.

    A preset is read once, when a run starts. If it or mnorm has changed since, the stored config stands in for it.
    """
    latest = request.latest()
    if not {"algorithm", "dataset"} <= latest.keys():
        return parse_test(request, saved, source)
    preset = request.preset()
    is_same_kind = (latest["algorithm"], latest["dataset"]) == (saved.algorithm, saved.dataset)
    is_same_preset = saved.preset is None or saved.preset.split()[0] == preset.split()[0]
    if saved.preset == preset or not (is_same_kind and is_same_preset):
        parsed = parse(request)
        return replace(parsed, config=parsed.config.with_precision_of(saved))
    parsed = parse_test(replace(request, layers=[layer for layer in request.layers if not layer.preset]), saved, source)
    today = parse(request).config
    kept = {key: stored for key, (stored, _) in today.changes_from(parsed.config).items()}
    if today.trainer["precision"] == AUTO and parsed.config.trainer["precision"] == FLOAT32:
        kept["trainer.precision"] = FLOAT32
    return replace(parsed, kept=kept)


def _check_keys(assignments: Iterable[Assignment], takes: Collection[str]) -> None:
    for key, _, source in assignments:
        if argument_of(key) not in takes:
            by_name = [known for known in takes if known.rpartition(".")[2] == key.rpartition(".")[2]]
            close = by_name or difflib.get_close_matches(key, takes, n=1)
            hint = f"Did you mean --{close[0]}? " if close else ""
            raise ConfigError(f"In {source}: --{key} is not a setting of this config. {hint}--help_all lists them.")


def _check_by_norm(request: Request, takes: Collection[str]) -> None:
    """Settings for the other norms are never used, so a typing error there would go unnoticed."""
    model_keys = "|".join(
        key.removeprefix("model.") for key in takes if key.startswith("model.") and key != "model.norm"
    )
    for layer in (layer for layer in request.layers if not layer.preset):
        for key in (key for key, _ in layer.settings if key.startswith("by_norm.")):
            found = re.fullmatch(rf"by_norm\.(.+?)\.({model_keys})(\..*)?", key)
            if found is None or not (is_plugin(found[1]) or found[1] in CHOICES):
                raise ConfigError(
                    f"In {layer.source}: {key} is not of the form by_norm.NORM.MODEL_KEY. Check both names."
                )


def _typed(parser: LightningArgumentParser, assignments: list[Assignment]) -> dict[str, Any]:
    for key, value, source in assignments:
        check_yaml_size(as_text(value), f"{key} in {source}")  # jsonargparse reads it as YAML
    try:
        return _dump(parser, parser.parse_args([f"--{key}={as_text(value)}" for key, value, _ in assignments]))
    except ArgumentError as error:
        named = [a for a in assignments if re.search(rf"{re.escape(argument_of(a.key))}\b", str(error))]
        where = f"In {named[-1].source}: {argument_of(named[-1].key)}" if named else "A setting"
        given = f" {as_text(named[-1].value)}" if named else " this value"
        raise ConfigError(f"{where} cannot be{given}. {_cause(error)}. --help_all describes it.") from error


def _options(key: str, default: dict[str, Any] | None, assignments: Iterable[Assignment]) -> dict[str, Any] | None:
    """Options are merged one by one, and null clears those given before."""
    options = dict(default or {})
    for given, value, source in assignments:
        if given.startswith(f"{key}."):
            is_number = key == "model.norm_options" and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", str(value))
            options[given.removeprefix(f"{key}.")] = read_value(str(value)) if is_number else value  # even in quotes
        elif given == key and value is None:
            options.clear()
        elif given == key:
            raise ConfigError(f"In {source}: {key} takes names with values, as in --{key}.NAME VALUE, or null.")
    return options or None


def _own_default(algorithm: type, argument: str) -> Any:
    """The default of the nearest constructor that has this argument. A user's algorithm may have changed it."""
    signatures = (inspect.signature(vars(kind)["__init__"]) for kind in algorithm.__mro__ if "__init__" in vars(kind))
    default = next(
        signature.parameters[argument].default for signature in signatures if argument in signature.parameters
    )
    return None if default is inspect.Parameter.empty else default


def _as_config(values: dict[str, Any]) -> Config:
    if values["seed_everything"] is True:  # as Lightning reads it
        values["seed_everything"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    check_count("seed_everything", values["seed_everything"], minimum=0)
    check_number("seed_everything", values["seed_everything"], maximum=2**32 - 1)
    check_number("save_minutes", values["save_minutes"])
    for key, path in values["data"].items():
        if rules_for(f"data.{key}").is_data_path and path is not None and not is_hub_name(path):
            values["data"][key] = str(Path(path).expanduser().absolute())
    if str(values["trainer"]["devices"]).isdigit():  # it may also be text, such as auto
        values["trainer"]["devices"] = int(values["trainer"]["devices"])
    precision = str(values["trainer"]["precision"] or FLOAT32)
    check_choice("trainer.precision", precision, [AUTO, *PRECISIONS, *SHORT_PRECISIONS])
    values["trainer"]["precision"] = SHORT_PRECISIONS.get(precision, precision)
    # Lightning's defaults are left out, since its arguments come and go between releases.
    defaults = _lightning_defaults() | {"float32_scores": False}
    values["trainer"] = {key: value for key, value in values["trainer"].items() if value != defaults[key]}
    return Config.from_dict(values)


def _parser_for(components: Components, for_help: bool = False) -> LightningArgumentParser:
    algorithm: type = components.algorithm
    data_module: type = components.data_module
    return _build_parser(algorithm, data_module, components.dataset_keys, for_help)


@lru_cache(maxsize=64)  # reading the classes' signatures takes longer than parsing, and a sweep parses every cell
def _build_parser(
    algorithm: type, data_module: type, dataset_keys: tuple[str, ...], for_help: bool
) -> LightningArgumentParser:
    parser = LightningArgumentParser(
        usage="mnorm fit --config FILE [--SETTING VALUE ...]", description="", exit_on_error=False, allow_abbrev=False
    )
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="Seeds the weights and the batches.")
    parser.add_argument("--save_minutes", type=float, default=10.0, help="The longest time between two saves.")
    # Plain text, so that jsonargparse never imports them: see `Plugins`.
    parser.add_argument("--model.norm", type=str, help=f"{', '.join(CHOICES)}, or an import path.")
    parser.add_argument("--model.backbone", type=str | None, help="conv4, a name of timm's, or an import path.")
    parser.add_class_arguments(algorithm, "model", skip={"spec", "norm", "backbone"}, fail_untyped=False)
    if "root" in dataset_keys:
        parser.add_argument("--data.root", type=str | None, help="The argument `root` of your Dataset.")
    if "dataset_options" in dataset_keys:
        parser.add_argument(
            "--data.dataset_options", type=dict[str, Any] | None, help="The other arguments of your Dataset."
        )
    given_by_run = {"seed", "transform", "dataset"} if data_module in TORCH_DATA_MODULES else {"seed", "transform"}
    if "data.augment" in parser.add_class_arguments(data_module, "data", skip=given_by_run, fail_untyped=False):
        parser.add_argument("--data.transform", type=str | None, help="The import path of your own augmentation.")
    hidden = set(UNSUPPORTED if for_help else ())  # otherwise they are parsed, to be refused with their reasons
    parser.add_class_arguments(
        Trainer, "trainer", skip={*hidden, "precision"}, fail_untyped=False, instantiate=False, sub_configs=True
    )
    parser.add_argument(
        "--trainer.precision",
        type=str | int | None,
        default=AUTO,
        help=f"A Lightning precision, or auto: bf16-mixed with float32_scores where that is faster, else {FLOAT32}.",
    )
    parser.add_argument(
        "--trainer.float32_scores", type=bool, default=False, help="With bf16-mixed, validate and test in float32."
    )
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    return parser


@lru_cache
def _trainer_parser() -> LightningArgumentParser:
    parser = LightningArgumentParser()
    parser.add_lightning_class_args(Trainer, "trainer")
    return parser


@lru_cache
def _lightning_defaults() -> dict[str, Any]:
    return dict(_dump(_trainer_parser(), _trainer_parser().get_defaults())["trainer"])


def _dump(parser: LightningArgumentParser, values: Namespace) -> dict[str, Any]:
    return dict(yaml.safe_load(parser.dump(values, format="plain_yaml", skip_unset=False, skip_validation=True)))


def _cause(error: Exception) -> str:
    """jsonargparse lists an error for each type that it tried. Only one about a class, or else the first, helps."""
    reasons = re.split(r"\n\s*(?:- |Given value)", str(error).rpartition("Errors:")[2])
    about_class = re.search(r"Problem with given class_path.*?(?=\n\s*- |\Z)", str(error), re.DOTALL)
    reason = about_class[0] if about_class else next(filter(str.strip, reasons))
    return re.sub(r'^(Parser key ".*?": )|\.? Got value: .*', "", one_line(reason)).rstrip(". ")
