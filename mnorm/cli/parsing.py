"""The command line, as LightningCLI reads it, for the algorithm and data set that the config names."""

import argparse
import re
import shlex
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentError
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.seed import isolate_rng

from data_modules import DATASETS
from mnorm.algorithms import ALGORITHMS
from mnorm.cli.config_files import dump_config, find_config, read_config
from mnorm.cli.settings import experiment_of
from mnorm.errors import ConfigError, check_choice, check_count, check_number
from mnorm.norms import NORMS
from mnorm.norms.core.factory import option_names
from mnorm.runs.checkpoint_files import SavedCheckpoint

TRAINER_DEFAULTS = {
    "devices": 1,
    "val_check_interval": 500,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
}


class StrictParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. --help shows the options.")


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def _add_command_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", action="append", help="A file or a preset's name. Later ones override.")
    parser.add_argument("--ckpt_path", type=user_path, help="The checkpoint to resume from, or to evaluate.")
    parser.add_argument("--run_dir", type=user_path, help="The run's folder. If it holds a run, fit goes on with it.")
    parser.add_argument("--algorithm", help=f"One of {', '.join(ALGORITHMS)}. A preset sets it.")
    parser.add_argument("--dataset", help=f"One of {', '.join(DATASETS)}. A preset sets it.")
    parser.add_argument("--print_config", action="store_true", help="Show all settings, and do nothing else.")


class CommandLine:
    """A first reading, of the options that decide which others there are."""

    def __init__(self, command: str, args: Sequence[str]) -> None:
        self.command = command
        self._parser = StrictParser(prog=f"mnorm {command}", add_help=False, allow_abbrev=False)
        _add_command_options(self._parser)
        self._options, self.overrides = self._parser.parse_known_args(args)
        self.config_files = [find_config(name) for name in self._options.config or []]
        self.ckpt_path: Path | None = self._options.ckpt_path
        self.run_dir: Path | None = self._options.run_dir
        self.wants_help = bool({"-h", "--help"} & set(self.overrides))

    def parse(self, checkpoint: SavedCheckpoint | None = None) -> "ParsedConfig":
        """Reads the checkpoint's settings, if one is given, then the config files, then the flags."""
        layers = {str(checkpoint.path): experiment_of(checkpoint.record.config)} if checkpoint else {}
        layers |= {str(path): read_config(path) for path in self.config_files}
        names: dict[str, Any] = {}
        for key in ("algorithm", "dataset"):
            given = [layer.pop(key) for layer in layers.values() if key in layer]
            names[key] = getattr(self._options, key) or (given[-1] if given else None)
            if names[key] is None:
                self._ask_for_config(key)

        parsed = ParsedConfig(self.command, names, layers, self.overrides)
        if self._options.print_config:
            print(dump_config(parsed.as_dict()), end="")
            raise SystemExit(0)
        return parsed

    def again_in(self, run_dir: Path) -> str:
        """This command, for going on with the run in `run_dir`."""
        kept = [("--config", name) for name in self._options.config or []]
        kept += [(f"--{key}", name) for key in ("algorithm", "dataset") if (name := getattr(self._options, key))]
        return shlex.join(["mnorm", self.command, *chain(*kept), *self.overrides, "--run_dir", str(run_dir)])

    def _ask_for_config(self, key: str) -> NoReturn:
        if self.wants_help:
            self._parser.epilog = "With --config or --ckpt_path, --help shows the model, data and trainer options."
            self._parser.print_help()
            raise SystemExit(0)
        raise ConfigError(f"No {key} is set. Start from a preset with --config; `mnorm list` shows them.")


class ParsedConfig(LightningCLI):
    """Every setting, typed and checked. It builds nothing: see `Experiment`."""

    def __init__(
        self, command: str, names: dict[str, str], layers: dict[str, dict[str, Any]], overrides: list[str]
    ) -> None:
        check_choice("algorithm", names["algorithm"], ALGORITHMS)
        check_choice("dataset", names["dataset"], DATASETS)
        self.names = names
        self.algorithm, self.dataset = ALGORITHMS[names["algorithm"]], DATASETS[names["dataset"]]
        self._layers = layers
        self._wants_help = bool({"-h", "--help"} & set(overrides))
        super().__init__(
            self.algorithm,
            self.dataset,
            args=overrides,
            run=False,
            save_config_callback=None,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": f"mnorm {command}", "description": "", "exit_on_error": False},
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = LightningArgumentParser(**kwargs, allow_abbrev=False)
        if self._wants_help:
            _add_command_options(parser)
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--save_minutes", type=float, default=10.0, help="The most between two last.ckpt.")
        # A name and nothing else, so that no config or checkpoint can name code to import.
        parser.add_argument("--model.norm", type=str, default="metanorm", help=f"One of {', '.join(NORMS)}.")
        parser.add_class_arguments(self.algorithm, "model", skip={"spec", "norm"})
        parser.add_class_arguments(self.dataset, "data", skip={"seed"})
        parser.add_lightning_class_args(Trainer, "trainer")
        self._lightning_defaults = self._dump(parser, parser.get_defaults())["trainer"]
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        config, source = parser.get_defaults(), "the command line"
        try:
            for source, layer in self._layers.items():  # noqa: B007, the handler below names the source
                config = _without_stale_options(config.clone(), parser.parse_object(layer, config))
            source = "the command line"
            self.config = _without_stale_options(config.clone(), parser.parse_args(args, config))
        except ArgumentError as error:
            raise ConfigError(f"In {source}: {_gist(error)} With --help, the command shows all options.") from error
        seed = self.config.seed_everything
        if seed is not True:
            check_count("seed_everything", seed, minimum=0)
            check_number("seed_everything", seed, maximum=2**32 - 1)
        check_number("save_minutes", self.config.save_minutes)

    def instantiate_classes(self) -> None:
        """Left to `Experiment`, since the model is built from the data and the run folder may refuse both."""

    def trainer_arguments(self) -> dict[str, Any]:
        """The trainer's settings, with the callbacks, loggers and strategies that they name built."""
        parser = LightningArgumentParser()
        parser.add_lightning_class_args(Trainer, "trainer")
        return dict(vars(parser.instantiate(parser.parse_object({"trainer": self.as_dict()["trainer"]})).trainer))

    def as_dict(self) -> dict[str, Any]:
        """Plain values. The trainer's are left out where they are Lightning's defaults, which may come and go."""
        config = self._dump(self.parser, self.config)
        trainer = {key: value for key, value in config["trainer"].items() if value != self._lightning_defaults[key]}
        for key in ("root", "lists"):
            if config["data"].get(key) is not None:
                config["data"][key] = str(Path(config["data"][key]).expanduser().absolute())
        return self.names | config | {"trainer": trainer}

    @staticmethod
    def _dump(parser: LightningArgumentParser, config: Any) -> dict[str, Any]:
        return dict(yaml.safe_load(parser.dump(config, skip_unset=False, skip_validation=True)))


def completed(saved: dict[str, Any], source: Path) -> dict[str, Any]:
    """A saved config, checked, and with the defaults of any keys that have been added since."""
    layer = experiment_of({"model": {}, "data": {}, "trainer": {}} | saved)
    names = {key: layer.pop(key) for key in ("algorithm", "dataset")}
    with isolate_rng(include_cuda=False):  # LightningCLI seeds as it parses
        return ParsedConfig("fit", names, {str(source): layer}, []).as_dict()


def _without_stale_options(before: Any, after: Any) -> Any:
    """A switch of norm drops the options inherited from the old one that the new one does not have."""
    inherited, options = before.model.norm_options or {}, after.model.norm_options or {}
    if after.model.norm != before.model.norm and after.model.norm in NORMS:
        known = option_names(NORMS[after.model.norm])
        after.model.norm_options = {k: v for k, v in options.items() if k in known or inherited.get(k) != v} or None
    return after


def _gist(error: ArgumentError) -> str:
    """jsonargparse lists every type that it tried, a line each."""
    text = " ".join(line.strip() for line in str(error).splitlines())
    is_number_for_text = re.search(r'"data\.(target|sources)".*Given value: .*\d', text)
    hint = " Put quotes around a name that looks like a number." if is_number_for_text else ""
    return re.sub(r"Subtypes:.*(?=Given value:)", "", text).rstrip(". ") + "." + hint
