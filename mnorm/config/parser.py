"""Parses a request into a typed, checked config, with Lightning's parser for the classes that it names."""

import inspect
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace, set_dumper
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser

from data_modules.storage.hub import is_hub_name
from mnorm.config.components import TORCH_DATA_MODULES, Components
from mnorm.config.files import NAME_KEYS, QUOTE_IT, refuse_unquoted_names
from mnorm.config.plugins import Plugins, is_plugin
from mnorm.config.preset_norm import settle_presets_norm
from mnorm.config.request import Layer, Request, plain
from mnorm.config.roles import Role, setting
from mnorm.config.settings import Config, flatten
from mnorm.config.trainer_settings import TRAINER_DEFAULTS, UNSUPPORTED, check_trainer_settings
from mnorm.config.yaml_limits import check_texts_in
from mnorm.errors import ConfigError, check_count, check_number, one_line
from mnorm.norms import NormFactory
from mnorm.norms.core.factory import CHOICES, option_names

Options = dict[str, bool | int | float | str] | None

# A class's default may be an Enum, as Timer's is, which jsonargparse's own dumper fails on.
set_dumper("plain_yaml", lambda values: yaml.safe_dump(plain(values), sort_keys=False))


@dataclass(frozen=True)
class ParsedConfig:
    """A config, with the classes that it names and the request that it came from."""

    config: Config
    components: Components
    request: Request

    def check(self) -> None:
        """Refuses settings that could not work with any data, on any machine."""
        norm = self.request.plugins.load("model.norm", self.config.norm)
        self.request.plugins.load("model.backbone", self.config.model["backbone"])
        factory = NormFactory(norm, **(self.config.model.get("norm_options") or {}))
        self.components.algorithm.check_pairing(factory, self.components.data_module.setting)
        check_trainer_settings(self.config.trainer)

    def may_change_at_test(self, key: str) -> bool:
        return setting(key).role is Role.TEST or key in [f"model.{k}" for k in self.components.algorithm.test_options]

    def with_defaults(self, saved: Config, source: Path) -> Config:
        """A stored config, ready to compare with this one: checked, and with the defaults of keys added since."""
        if (saved.algorithm, saved.dataset) != (self.config.algorithm, self.config.dataset):
            return saved  # it differs anyway, and its classes need not be imported to say so
        return parse(Request(self.request.plugins), Layer.stored(saved, source)).config

    def trainer_arguments(self) -> dict[str, Any]:
        """The trainer's settings, with the callbacks, loggers and strategies that they name built."""
        parser = _trainer_parser()
        try:
            built = parser.instantiate(parser.parse_object({"trainer": self.config.as_dict()["trainer"]}))
        except Exception as error:  # a constructor can fail in any way, most often for want of a package
            other = f"One of the trainer's callbacks, loggers or other classes cannot be built: {_cause(error)}"
            raise ConfigError(_problem_with_class(error) or other) from error
        return dict(vars(built.trainer)) | self.request.trainer_objects

    def help(self) -> str:
        return _parser_for(self.components, for_help=True).format_help()


def parse(request: Request, stored: Layer | None = None) -> ParsedConfig:
    """Applies the stored settings, if there are any, then the request's layers, then its flags."""
    layers = [stored, *request.layers] if stored else request.layers
    check_texts_in(request.flags, "A flag's value")
    for layer in layers:
        check_texts_in(layer.settings, f"A value in {layer.source}")
        refuse_unquoted_names(flatten(layer.settings), f"In {layer.source}: ")
    keys = {key: value for layer in layers for key, value in flatten(layer.settings).items()}
    for key in ("algorithm", "dataset"):
        if keys.get(key) is None:
            raise ConfigError(f"No {key} is set. Start from a preset with --config; `mnorm list` shows them.")
    has_target = "data.target" in keys or request.has_flag("data.target")
    components = Components.load(keys["algorithm"], keys["dataset"], has_target, request.plugins)

    parser = _parser_for(components)
    values = parser.get_defaults()
    for name in ("norm", "backbone"):
        if (default := _own_default(components.algorithm, name)) is not None:
            values.model[name] = request.plugins.add(f"model.{name}", default)
    has_own_backbone = is_plugin(request.backbone_flag or keys.get("model.backbone"))
    has_other_algorithm = any(
        layer.settings.get("algorithm", keys["algorithm"]) != keys["algorithm"] for layer in layers if layer.preset
    )
    for layer in layers:
        settings = {key: value for key, value in layer.settings.items() if key not in ("algorithm", "dataset")}
        # A preset's images and weights must not silently replace the user's own.
        if layer.preset and is_plugin(keys["dataset"]):
            settings = _keeping(settings, "data", vars(values.data).keys() - {"root"})
        if layer.preset and has_own_backbone:
            settings = _keeping(settings, "model", settings.get("model", {}).keys() - {"pretrained"})
        if layer.preset and has_other_algorithm:  # such as ProtoNets' cosine_scale, which MAML does not take
            settings = _keeping(settings, "model", vars(values.model).keys())
        if settings:
            parse_layer = partial(parser.parse_object, settings, defaults=False)  # they are in `values` already
            values = _apply(parse_layer, values, layer.source, request.plugins, keeps_options=bool(layer.preset))
    values = _apply(partial(parser.parse_args, request.flags), values, "the command line", request.plugins)
    settle_presets_norm(values.model, layers, request)
    return ParsedConfig(_as_config(keys["algorithm"], keys["dataset"], _dump(parser, values)), components, request)


def _apply(
    parse_into: Callable[[Namespace], Namespace],
    before: Namespace,
    source: str,
    plugins: Plugins,
    keeps_options: bool = False,
) -> Namespace:
    """Applies a layer. If it changes the norm, it drops the inherited options that the new norm does not have.

    A preset `keeps_options`, until `settle_presets_norm` knows which norm is wanted.
    """
    try:
        after = parse_into(before.clone())
    except ArgumentError as error:
        raise ConfigError(f"In {source}: {_summary(error)} `mnorm fit --help_all` shows all options.") from error
    old, new = before.model, after.model
    if new.norm != old.norm and old.get("norm_options") and not keeps_options:
        known = option_names(plugins.load("model.norm", new.norm))
        options = (new.norm_options or {}).items()
        new.norm_options = {k: v for k, v in options if k in known or old.norm_options.get(k) != v} or None
    return after


def _keeping(settings: dict[str, Any], section: str, keys: Collection[str]) -> dict[str, Any]:
    return settings | {section: {key: value for key, value in settings.get(section, {}).items() if key in keys}}


def _own_default(algorithm: type, argument: str) -> Any:
    """The default of the nearest constructor that has this argument. A user's algorithm may have changed it."""
    signatures = (inspect.signature(vars(kind)["__init__"]) for kind in algorithm.__mro__ if "__init__" in vars(kind))
    default = next(own.parameters[argument].default for own in signatures if argument in own.parameters)
    return None if default is inspect.Parameter.empty else default


def _as_config(algorithm: str, dataset: str, values: dict[str, Any]) -> Config:
    if values["seed_everything"] is True:  # as Lightning reads it
        values["seed_everything"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    check_count("seed_everything", values["seed_everything"], minimum=0)
    check_number("seed_everything", values["seed_everything"], maximum=2**32 - 1)
    check_number("save_minutes", values["save_minutes"])
    for key, path in values["data"].items():
        if setting(f"data.{key}").is_data_path and path is not None and not is_hub_name(path):
            values["data"][key] = str(Path(path).expanduser().absolute())
    # Lightning's defaults are left out, since its arguments come and go between releases.
    values["trainer"] = {key: value for key, value in values["trainer"].items() if value != _lightning_defaults()[key]}
    return Config.from_dict({"algorithm": algorithm, "dataset": dataset} | values)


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
        parser.add_argument("--data.dataset_options", type=Options, help="The other arguments of your Dataset.")
    given_by_run = {"seed", "transform", "dataset"} if data_module in TORCH_DATA_MODULES else {"seed", "transform"}
    if "data.augment" in parser.add_class_arguments(data_module, "data", skip=given_by_run, fail_untyped=False):
        parser.add_argument("--data.transform", type=str | None, help="The import path of your own augmentation.")
    hidden = set(UNSUPPORTED if for_help else ())  # otherwise they are parsed, to be refused with their reasons
    parser.add_class_arguments(Trainer, "trainer", skip=hidden, fail_untyped=False, instantiate=False, sub_configs=True)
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


def _summary(error: ArgumentError) -> str:
    """jsonargparse's message on one line, without its list of the types that it tried."""
    text = " ".join(line.strip() for line in str(error).splitlines())
    if problem := _problem_with_class(error):
        return f"{problem}. A class's arguments go under its init_args."
    if found := re.search(r'"(trainer\.(?:callbacks|logger|plugins))".*Given value: (.*)', text):
        return f"{found[1]} takes the name or import path of a class of that kind, which {found[2]} is not."
    is_about_a_name = re.search(rf'"({"|".join(NAME_KEYS)})".*Given value: ', text)
    hint = f" {QUOTE_IT}" if is_about_a_name else ""
    return re.sub(r"Subtypes:.*(?=Given value:)", "", text).rstrip(". ") + "." + hint


def _cause(error: Exception) -> str:
    """jsonargparse lists an error for each type that it tried. A setting's class is the first of them."""
    found = re.search(r"Errors:\s*- (.*?)\n\s*- ", str(error), re.DOTALL)
    return one_line(found[1] if found else error)


def _problem_with_class(error: Exception) -> str | None:
    found = re.search(r"Problem with given class_path '(.*?)':(.*?)(?:\n\s*- |\Z)", str(error), re.DOTALL)
    return None if found is None else f"{found[1]} cannot be built: {one_line(found[2]).rstrip('.')}"
