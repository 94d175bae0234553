"""All use of Lightning's private parts. Check this file first when a new Lightning breaks a test."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.spike import TrainingSpikeException
from pytorch_lightning.utilities import disable_possible_user_warnings
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mnorm.errors import ConfigError, RunError, one_line

LIGHTNING = {"pytorch_lightning", "lightning_fabric"}
ADD_ONS = ("callbacks", "loggers", "profilers")  # the parts of Lightning that run only because a user asked


def reset_loop_counters(checkpoint: dict[str, Any], accumulated_passes: int) -> None:
    """Rewrites a checkpoint's loop counters as a function of its step alone.

    As saved, they depend on the hook that saved them. A resumed run would then validate and log at other steps
    than an uninterrupted one.
    """
    loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    counts = {
        "epoch_progress": 0,
        "epoch_loop.batch_progress": step * accumulated_passes,
        "epoch_loop.val_loop.batch_progress": 0,
    }
    for name, count in counts.items():
        for scope in ("total", "current"):
            loop[name][scope] = dict.fromkeys(loop[name][scope], count)
        if "is_last_batch" in loop[name]:
            loop[name]["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def restore_global_step(trainer: pl.Trainer, checkpoint: dict[str, Any]) -> None:
    """`trainer.validate` does not restore the step, and would log at step 0."""
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])


def add_callbacks(trainer: Any, *callbacks: pl.Callback) -> None:
    """For callbacks that need the run folder, which is chosen after the trainer is built."""
    trainer.callbacks += callbacks


def logging_interval(trainer: Any) -> int:
    return int(trainer.log_every_n_steps)


def stop_training_workers(trainer: pl.Trainer) -> None:
    """After an exception in a validation, Lightning leaves the training loader's processes running."""
    trainer.fit_loop.teardown()


def kill_launched_ranks(trainer: pl.Trainer) -> None:
    """Ends the DDP processes that this one started."""
    for process in getattr(trainer.strategy.launcher, "procs", []):
        process.kill()


@contextmanager
def lightning_contained() -> Iterator[None]:
    """Hides Lightning's tips, turns its refusals into `ConfigError`, and afterwards resets torch's global switches."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only, benchmark = torch.is_deterministic_algorithms_warn_only_enabled(), torch.backends.cudnn.benchmark
    try:
        with warnings.catch_warnings(), _without_tips():
            disable_possible_user_warnings()
            warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # Lightning's own use of an old torch name
            # DDP compares even the unused stride of an axis of size 1, such as the channels of grey images.
            warnings.filterwarnings("ignore", message=r"(?s)Grad strides do not match.*grad\.sizes\(\) = [^]]*\b1\b")
            yield
    except MisconfigurationException as error:
        raise ConfigError(one_line(error)) from error
    except TrainingSpikeException as error:
        raise RunError(f"{error}, so SpikeDetection ended the run. Without it, the run resumes.") from error
    except (ImportError, RuntimeError, ValueError) as error:
        if not _is_in_add_on(traceback.extract_tb(error.__traceback__)[-1].filename):
            raise
        raise ConfigError(one_line(error)) from error
    finally:
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


def _is_in_add_on(source_file: str) -> bool:
    folders = Path(source_file).parts
    return any(package in LIGHTNING and part in ADD_ONS for package, part in pairwise(folders))


@contextmanager
def _without_tips() -> Iterator[None]:
    """Tips have the log level of a profiler's report and a callback's messages, so they are told by their source."""

    def is_wanted(record: logging.LogRecord) -> bool:
        is_lightnings = not LIGHTNING.isdisjoint(Path(record.pathname).parts)
        return record.levelno > logging.INFO or not is_lightnings or _is_in_add_on(record.pathname)

    quiet = [logging.getLogger(name) for name in LIGHTNING]
    shared = logging.getLogger("pytorch_lightning.utilities.rank_zero")  # tips and callbacks both write to this one
    heard = [shared, *(logging.getLogger(f"pytorch_lightning.{part}") for part in ADD_ONS)]
    levels = {logger: logger.level for logger in quiet + heard}
    try:
        for logger in levels:
            logger.setLevel(logging.INFO if logger in heard else logging.WARNING)
        shared.addFilter(is_wanted)
        yield
    finally:
        shared.removeFilter(is_wanted)
        for logger, level in levels.items():
            logger.setLevel(level)
