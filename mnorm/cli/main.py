"""The entry point. Nothing in `cli` imports torch until a command runs, so that help and `list` answer at once."""

import gc
import os
import sys

import mnorm
from mnorm.cli import commands, options
from mnorm.errors import ConfigError, RunError, Stopped
from mnorm.runs.process import claim_process, is_launched_by_first_rank
from mnorm.text import show

OUT_OF_MEMORY = ("DefaultCPUAllocator", "out of memory")


def main(args: list[str] | None = None) -> int:
    """Runs one command, such as `["fit", "--config", "generated_fewshot.yaml"]`. Returns its exit status."""
    try:
        _run_command(sys.argv[1:] if args is None else args)
    except KeyboardInterrupt:
        return 130
    except Stopped as stopped:
        # Lightning takes any status but 0 of its own ranks for a crash, and kills the first one as it closes down.
        return 0 if is_launched_by_first_rank() else stopped.status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RunError, OSError) as error:
        return _failed(error, 1)
    except ValueError as error:
        if not isinstance(error, ConfigError) and not isinstance(error, _data_error()):
            raise
        return _failed(error, 2)
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch raises a plain RuntimeError.
        if not isinstance(error, MemoryError) and not any(text in str(error) for text in OUT_OF_MEMORY):
            raise
        advice = "Use a smaller batch size, image size or network, or raise --trainer.accumulate_grad_batches."
        return _failed(RunError(f"There is not enough memory. {advice}"), 1)
    return 0


def _run_command(args: list[str]) -> None:
    try:
        command = options.top_parser().parse_args(args[:1] or ["--help"]).command
        arguments = options.parse(command, args[1:])
        if command not in ("list", "report"):
            _ = mnorm.load_config  # which imports torch and Lightning in the fastest way
        getattr(commands, f"run_{command}")(*arguments)
    finally:
        sys.stdout.flush()  # after --help too, or a closed pipe would be reported as Python exits


def _data_error() -> type[Exception]:
    from data_modules import DataError  # slow to import

    return DataError


def _failed(error: Exception, status: int) -> int:
    show(f"mnorm: error: {error}", file=sys.stderr)
    return status


def run() -> None:
    """The `mnorm` program. Unlike `main`, it owns its process."""
    claim_process()
    status = main()
    gc.freeze()  # Python would otherwise search all of torch for garbage as it exits
    sys.exit(status)
