"""All use of Lightning's private parts. Check this file first when a new Lightning breaks a test."""

import inspect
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
from pytorch_lightning.utilities import disable_possible_user_warnings, rank_zero_only
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from mnorm.errors import ConfigError, RunError, one_line

LIGHTNING = ("pytorch_lightning", "lightning_fabric")
ADD_ONS = ("callbacks", "loggers", "profilers")  # the parts of Lightning that run only because a user asked


class RunTrainer(pl.Trainer):
    """Lightning's Trainer, with the few things that a run needs and that it does not offer.

    Attributes:
        validation_due: Whether `fit` begins with the validation that its checkpoint was saved just before.
    """

    callbacks: list[pl.Callback]
    log_every_n_steps: int
    validation_due = False

    def _run_sanity_check(self) -> None:
        if not self.validation_due:
            return super()._run_sanity_check()
        loop = self.fit_loop.epoch_loop.val_loop
        self.validating = True
        loop.run()
        loop.batch_progress.reset()
        self.training = True

    @property
    def spawns_ranks(self) -> bool:
        """Whether the strategy trains in child processes only, from which no score would come back."""
        return getattr(self.strategy, "_start_method", "popen") != "popen"

    @property
    def has_external_ranks(self) -> bool:
        environment: Any = getattr(self.strategy, "cluster_environment", None)
        return self.num_nodes > 1 or (self.world_size > 1 and environment.creates_processes_externally)

    def checkpoint(self) -> dict[str, Any]:
        """What `save_checkpoint` would write. Every rank must call it."""
        return self._checkpoint_connector.dump_checkpoint(weights_only=False)

    def max_over_ranks(self, *values: int) -> list[int]:
        """The maximum of each value over all ranks. Every rank must call it at the same point."""
        if self.world_size == 1:
            return list(values)
        mine = torch.tensor(values, dtype=torch.long, device=self.strategy.root_device)
        return self.strategy.reduce(mine, reduce_op="max").tolist()

    def kill_launched_ranks(self) -> None:
        for process in getattr(self.strategy.launcher, "procs", []):
            process.kill()

    def stop_loader_processes(self) -> None:
        """After an exception in a validation, Lightning leaves the training loader's processes running."""
        self.fit_loop.teardown()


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


def averaging_arguments(callback: pl.Callback) -> dict[str, Any]:
    """The decay of Lightning's WeightAveraging, which it keeps only inside a function."""
    functions = vars(callback).get("_kwargs", {}).values() if isinstance(callback, pl.callbacks.WeightAveraging) else ()
    closures = (inspect.getclosurevars(inspect.unwrap(function)) for function in filter(inspect.isfunction, functions))
    return {
        name: value
        for closure in closures
        for name, value in closure.nonlocals.items()
        if isinstance(value, int | float)
    }


def set_process_rank(rank: int) -> None:
    """Lightning's loggers write only on rank 0, and at import it takes the rank from variables such as SLURM_PROCID."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


@contextmanager
def lightning_contained() -> Iterator[None]:
    """Hides Lightning's tips, turns its refusals into our errors, and afterwards resets the globals that it sets."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only, benchmark = torch.is_deterministic_algorithms_warn_only_enabled(), torch.backends.cudnn.benchmark
    wanted = dict.fromkeys([*LIGHTNING, "pytorch_lightning.utilities.rank_zero"], logging.WARNING)
    wanted |= {f"pytorch_lightning.{part}": logging.INFO for part in ADD_ONS}  # such as a profiler's report
    levels = {name: logging.getLogger(name).level for name in wanted}
    _set_levels(wanted)
    try:
        with warnings.catch_warnings():
            disable_possible_user_warnings()  # such as that srun is installed but not used
            warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # Lightning's use of a deprecated torch name
            # DDP compares even the unused stride of an axis of size 1, such as the channels of grey images.
            warnings.filterwarnings("ignore", message=r"(?s)Grad strides do not match.*grad\.sizes\(\) = [^]]*\b1\b")
            yield
    except MisconfigurationException as error:
        raise ConfigError(one_line(error)) from error
    except TrainingSpikeException as error:
        raise RunError(f"{error}, so SpikeDetection ended the run. Without it, the run resumes.") from error
    except (ImportError, RuntimeError, ValueError) as error:
        folders = Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts
        if not any(package in LIGHTNING and part in ADD_ONS for package, part in pairwise(folders)):
            raise
        raise ConfigError(one_line(error)) from error
    finally:
        _set_levels(levels)
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


def _set_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
