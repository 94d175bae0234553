"""The entry point. It imports nothing heavy, so that `mnorm --help` answers at once."""

import argparse
import ctypes
import platform
import sys
from pkgutil import resolve_name

import mnorm
from mnorm.errors import ConfigError, RunError

COMMANDS = {
    "fit": ("fit:fit", "train, then test the best checkpoint"),
    "test": ("evaluate:test", "score a checkpoint on the test split"),
    "validate": ("evaluate:validate", "score a checkpoint on the validation split"),
    "sweep": ("sweep:sweep", "run a grid of experiments, or go on with one"),
    "report": ("report:report", "turn runs into tables and figures"),
    "predict": ("inference:predict", "classify images into a CSV file"),
    "export": ("inference:export", "write a classifier as ONNX or torch.export"),
    "data": ("data:data", "download a data set, or check a copy of it"),
    "list": ("listing:show", "show the presets, sweeps, norms, algorithms and data sets"),
}


def main(args: list[str] | None = None) -> int:
    """Runs one command, such as `["fit", "--config", "generated_fewshot.yaml"]`. Returns its exit status."""
    args = sys.argv[1:] if args is None else args
    parser = argparse.ArgumentParser(
        prog="mnorm",
        description=mnorm.__doc__,
        epilog="Try: mnorm fit --config generated_fewshot.yaml. Add --help to that to see its options.",
    )
    parser.add_argument("--version", action="version", version=f"mnorm {mnorm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1] or ["--help"]).command

    try:
        return _run_command(command, args[1:])
    except KeyboardInterrupt:
        return 130


def _run_command(command: str, args: list[str]) -> int:
    from pytorch_lightning.utilities.exceptions import MisconfigurationException

    from data_modules import DataError
    from mnorm.cli.trainer import quieten_lightning

    quieten_lightning()
    try:
        return int(resolve_name(f"mnorm.cli.{COMMANDS[command][0]}")(args))
    except (ConfigError, DataError, MisconfigurationException) as error:
        print(f"mnorm: error: {error}", file=sys.stderr)
        return 2
    except (RunError, OSError) as error:
        print(f"mnorm: error: {error}", file=sys.stderr)
        return 1


def run() -> None:
    """The program. Unlike `main`, it owns its process."""
    keep_freed_memory()
    sys.exit(main())


def keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back when it is freed, and faults them in again the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
