"""Each command's options and help. Settings such as `--model.lr` are passed on as text."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import mnorm
from mnorm.cli.listing import TOPICS
from mnorm.config.files import find_config, written_settings
from mnorm.errors import ConfigError

SUMMARIES = {
    "fit": "train, then test the best checkpoint",
    "test": "score a checkpoint on the test split",
    "validate": "score a checkpoint on the validation split",
    "sweep": "run a grid of experiments, or resume one",
    "report": "turn runs into tables and figures",
    "adapt": "adapt a trained classifier to a new site, from a few unlabelled images",
    "predict": "label images, using a few labelled examples or a checkpoint",
    "export": "write a classifier as ONNX or torch.export, or a checkpoint to share",
    "data": "download a data set, or check a copy of it",
    "list": "show where to start, or all presets, sweeps, norms or data sets",
}
SELECTION_RULES = ("source_validation", "leave_one_out", "oracle")
SWEEP_OPTIONS = ("file", "sweep_dir", "index", "dry_run", "status", "launcher", "jobs", "select", "trust", "help")

FIT_SETTINGS = """common settings, which override the config:
  --model.norm NAME       metanorm_gated, frozen, ..., or mine.MyNorm
  --model.backbone NAME   conv4, resnet18, ..., or mine.MyNetwork
  --model.pretrained NAME timm/<name>, a file of weights, or null
  --model.lr RATE         the learning rate
  --data.root PATH        the folder or archive of the images
  --data.target DOMAIN    the domain to hold out, `all` (each in turn) or `none`
  --data.ways N, --data.shots N   classes and support images of an episode
  --trainer.max_steps N   optimizer updates
  --trainer.devices N     more than one uses DDP
  --seed_everything N     seeds the weights and the batches
  --algorithm NAME, --dataset NAME   see `mnorm list`, or give mine.MyClass
"""
TEST_SETTINGS = """settings that often differ from training:
  --data.root PATH, --data.target NAME, --data.ways N, --data.shots N,
  --data.test_episodes N, --data.eval_seed N, --model.query_mode MODE,
  --trainer.devices N
"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. --help shows the options.")


def top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mnorm", description=mnorm.__doc__, epilog="Try: mnorm fit --config generated_fewshot.yaml"
    )
    parser.add_argument("--version", action="version", version=f"mnorm {mnorm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in SUMMARIES.items():
        commands.add_parser(name, help=summary)
    return parser


def parse(command: str, args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the remaining words, which are settings."""
    parser = Parser(
        prog=f"mnorm {command}",
        description=f"{SUMMARIES[command][0].upper()}{SUMMARIES[command][1:]}.",
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=26),
        allow_abbrev=False,
    )
    OPTIONS[command](parser)
    if command not in ("report", "list"):
        add = parser.add_argument
        add("--trust", action="append", default=[], metavar="MODULE", help="let a stored run import this module")
    if command == "fit" and {"-h", "--help"} & set(args):
        parser.epilog = FIT_SETTINGS + _settings_of_configs(args)
    if command in ("fit", "test", "validate", "data"):
        return parser.parse_known_args(args)
    # The settings that were given are declared, or the value of one could be taken for a file.
    given = dict.fromkeys(arg[2:].partition("=")[0] for arg in args if arg.startswith("--"))
    keys = [key for key in given if key and key not in SWEEP_OPTIONS] if command == "sweep" else []
    if command in ("adapt", "predict", "export"):
        keys = [key for key in given if key.startswith("data.")]
    for key in keys:
        parser.add_argument(f"--{key}", dest=key, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args(args)
    return options, [f"--{key}={getattr(options, key)}" for key in keys]


def _settings_of_configs(args: list[str]) -> str:
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", default=[])
    names = parser.parse_known_args(args)[0].config
    keys = dict.fromkeys(key for name in names for key in written_settings(find_config(name)))
    others = [f"--{key}" for key in keys if f"--{key} " not in FIT_SETTINGS and not key.startswith("by_norm")]
    lines = [", ".join(others[start : start + 3]) for start in range(0, len(others), 3)]
    return "\nthis config also sets:\n  " + ",\n  ".join(lines) if lines else ""


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_config_options(parser: Parser, config_help: str) -> None:
    parser.add_argument("--config", action="append", metavar="FILE", help=config_help)
    parser.add_argument("--print_config", action="store_true", help="print all settings, and do nothing else")
    parser.add_argument("--help_all", action="store_true", help="describe every setting of this config")


def _fit(parser: Parser) -> None:
    parser.usage = "mnorm fit --config FILE [--run_dir DIR] [--SETTING VALUE ...]"
    _add_config_options(parser, "a preset (see `mnorm list`) or a YAML file")
    parser.add_argument("--run_dir", type=_path, metavar="DIR", help="the run's folder; a run in it is resumed")
    parser.add_argument("--ckpt_path", type=_path, metavar="FILE", help="a checkpoint to resume from")
    parser.add_argument(
        "--test", type=str.lower, choices=("true", "false"), default="true", help="false: skip the test"
    )


def _evaluate(parser: Parser) -> None:
    parser.usage, parser.epilog = "%(prog)s --ckpt_path FILE [--run_dir DIR] [--SETTING VALUE ...]", TEST_SETTINGS
    parser.add_argument("--ckpt_path", type=_path, metavar="FILE", help="such as <run>/checkpoints/best.ckpt")
    parser.add_argument("--run_dir", type=_path, metavar="DIR", help="a new folder in which to save the result")
    _add_config_options(parser, "a YAML file of settings to change")


def _data(parser: Parser) -> None:
    parser.usage = "mnorm data (NAME | --config FILE) [--download] [--data.KEY VALUE ...]"
    parser.epilog = (
        "It prints the counts, unreadable files and duplicates, and checks that the\n"
        "episodes fit. `mnorm list datasets` shows the names, and --data.root gives the place."
    )
    parser.add_argument("--download", action="store_true", help="download it into --data.root if it is absent")
    parser.add_argument("--mirror", metavar="URL", help="download the same files from this address")
    _add_config_options(parser, "a preset or a YAML file, whose data is checked")


def _sweep(parser: Parser) -> None:
    parser.epilog = (
        "Any other flag, such as --data.root PATH, is set in every run. A flag for a key\n"
        "of the file's grid chooses that key's values: --model.norm '[cbn,tbn]'.\n"
        "A list for another key adds it to the grid: --model.lr '[1e-4,1e-3]'.\n"
        "Flags also set the file's search and slurm sections: --search.trials 16,\n"
        "--slurm.partition gpu."
    )
    parser.add_argument("file", metavar="FILE", help="a sweep file, or a shipped sweep (see `mnorm list sweeps`)")
    parser.add_argument("--sweep_dir", type=_path, metavar="DIR", help="by default lightning_logs/<sweep's name>")
    parser.add_argument("--index", type=int, metavar="N", help="run only this cell, counted from 0")
    status = "show what is done, running, failed and left, and run nothing"
    parser.add_argument("--status", "--dry_run", dest="dry_run", action="store_true", help=status)
    parser.add_argument("--launcher", choices=("local", "slurm"), help="run jobs side by side here, or submit them")
    parser.add_argument("--jobs", type=int, metavar="N", help="how many jobs at a time")
    _add_select_option(parser, "which trials of a search are tested")


def _add_select_option(parser: Parser, purpose: str) -> None:
    rules = ", ".join(SELECTION_RULES)
    parser.add_argument("--select", choices=SELECTION_RULES, metavar="RULE", help=f"{purpose}: {rules}")


def _report(parser: Parser) -> None:
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="a run, or a folder above runs")
    parser.add_argument("--baseline", metavar="ROW", help="add the paired differences from this row, such as frozen")
    formats = "also write a .md, .tex, .html, .csv, .svg or .pdf file; repeatable"
    parser.add_argument("--output", action="append", default=[], metavar="FILE", help=formats)
    _add_select_option(parser, "make each method one row, with its settings chosen by this rule")
    parser.add_argument("--validation", action="store_true", help="show only validation accuracy, for tuning")
    parser.add_argument("--pool_precisions", action="store_true", help="pool seeds that ran in different precisions")


def _add_site_options(parser: Parser, is_required: bool) -> None:
    parser.epilog = (
        "Files are read as for training, and take the same flags: --data.subfolders,\n"
        "--data.split_names, --data.columns, --data.ignore, --data.literal,\n"
        "--data.levels, --data.encoding, --data.bit_depth and --data.value_range."
    )
    site = "unlabelled images of a new site, for the model to adapt to"
    parser.add_argument("--site", metavar="PATH", required=is_required, help=site)
    source = "images like the model's training images; not needed for an mnorm checkpoint"
    parser.add_argument("--source", metavar="PATH", help=source)


def _adapt(parser: Parser) -> None:
    parser.usage = "mnorm adapt MODEL --site PATH [--source PATH] --output DIR [OPTIONS]"
    model = "a checkpoint of mnorm, a timm name or folder, hf-hub:<repository>, or a file of weights"
    parser.add_argument("model", metavar="MODEL", help=model)
    _add_site_options(parser, is_required=True)
    output = "a folder for model.onnx, report.html, labels.csv and to_label.csv"
    parser.add_argument("--output", type=_path, required=True, metavar="DIR", help=output)
    parser.add_argument("--labelled", metavar="PATH", help="to_label.csv, with its labels filled in")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="the names of the model's outputs, in order")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--skip_broken", action="store_true", help="leave out images that cannot be read")
    add = parser.add_argument_group("for a file of weights").add_argument
    add("--architecture", metavar="NAME", help="a network of timm's or torchvision's, or mine.MyNetwork")
    add("--image_size", type=int, metavar="N", help="the side of its input, to which a whole image is resized")
    add(
        "--crop", type=float, metavar="SHARE", help="cut out the centre instead: 0.875 for Resize(256), CenterCrop(224)"
    )
    add("--mean", type=float, nargs="+", metavar="X", help="the input's mean per channel; default: the architecture's")
    add("--std", type=float, nargs="+", metavar="X", help="the input's std per channel; default: the architecture's")


def _add_classifier_options(parser: Parser, output_help: str) -> None:
    examples = "examples: a folder or archive of <class>/<image>, or a table"
    parser.add_argument("--support", metavar="PATH", help=examples)
    _add_site_options(parser, is_required=False)
    parser.add_argument("--ckpt_path", metavar="FILE", help="a trained model; without one, the examples are enough")
    parser.add_argument("--pretrained", metavar="NAME", help="without a checkpoint: timm/<name>; by default DINOv2")
    parser.add_argument(
        "--architecture", metavar="NAME", help="the network of a --pretrained file; by default resnet18"
    )
    parser.add_argument("--image_size", type=int, metavar="N", help="without a checkpoint: the side of its input")
    parser.add_argument("--output", type=_path, required=True, metavar="FILE", help=output_help)


def _predict(parser: Parser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    _add_classifier_options(parser, "a .csv file of path, label and probability")
    parser.add_argument("--top_k", type=int, default=1, metavar="N", help="list each image's N most likely classes")
    parser.add_argument("--batch_size", type=int, default=64, metavar="N", help="images in memory at a time")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--skip_broken", action="store_true", help="leave out images that cannot be read")


OPTIONS: dict[str, Callable[[Parser], object]] = {
    "fit": _fit,
    "test": _evaluate,
    "validate": _evaluate,
    "sweep": _sweep,
    "report": _report,
    "adapt": _adapt,
    "predict": _predict,
    "export": lambda parser: _add_classifier_options(parser, "a .onnx file, .pt2 for torch.export, or .ckpt to share"),
    "data": _data,
    "list": lambda parser: parser.add_argument("topic", nargs="?", choices=TOPICS, help="describe every one of these"),
}
