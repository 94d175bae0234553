"""Where `mnorm fit` works, what it goes on from, and whether it may."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnorm.cli.config_files import dump_config, is_written_by_a_run, read_config
from mnorm.cli.experiment import Experiment
from mnorm.cli.parsing import CommandLine, completed
from mnorm.cli.settings import refuse_changes
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import SavedCheckpoint, read_checkpoint
from mnorm.runs.folder import RunFolder, atomic_write
from mnorm.runs.results import read_results, set_results_aside
from mnorm.runs.resuming import adopt, best_so_far

RUN_DIR_VARIABLE = "_MNORM_RUN_DIR"  # tells the ranks that Lightning starts which folder rank 0 made


@dataclass
class Destination:
    """The folder to work in, unless it is to be a new one, and the checkpoint to go on from, if any."""

    folder: RunFolder | None
    checkpoint: SavedCheckpoint | None

    @classmethod
    def of(cls, command: CommandLine) -> "Destination":
        if run_dir := command.run_dir or os.environ.get(RUN_DIR_VARIABLE):
            folder: RunFolder | None = RunFolder(Path(run_dir))
        else:
            # Any checkpoint but a run's latest starts a new folder, so that later progress is never overwritten.
            folder = RunFolder.ending_at(command.ckpt_path) if command.ckpt_path else None
        own = _latest_in(folder) if folder else None
        given = read_checkpoint(command.ckpt_path) if command.ckpt_path else None
        if folder is None or own is None or given is None:
            return cls(folder, own or given)
        is_the_same = (own.step, own.record.config) == (given.step, given.record.config)
        if not is_the_same and own.record.origin != given.digest():
            raise ConfigError(
                f"{folder.path} holds a run at step {own.step}, which {given.path} would overwrite. Leave out "
                "--ckpt_path to go on with that run, or choose another --run_dir."
            )
        return cls(folder, own)

    def refuse_other_experiment(self, experiment: Experiment) -> None:
        folder, checkpoint = self.folder, self.checkpoint
        if checkpoint is not None:
            saved = completed(checkpoint.record.config, checkpoint.path)
            # An extension may be shortened again, but not to below the first length or the steps already taken.
            lengths = [saved["trainer"].get("max_steps", 0), *(old["from"] for old in checkpoint.record.extensions)]
            allowed = ["trainer.max_steps"] * (experiment.trainer.max_steps >= max(min(lengths), checkpoint.step + 1))
            if experiment.data.setting != "domains":  # there, an update's images see each other
                allowed.append("trainer.accumulate_grad_batches")
            advice = (
                "A run goes on as it was, or with a higher trainer.max_steps; without --config it takes its own "
                "settings. For another experiment, choose another --run_dir and no --ckpt_path."
            )
            refuse_changes(saved, experiment.config, allowed, advice)
        if folder is not None and folder.config.is_file() and not (folder.last.exists() or folder.best.exists()):
            saved = completed(read_config(folder.config), folder.config)
            refuse_changes(saved, experiment.config, [], f"{folder.path} is taken: choose another --run_dir.")

    def finished_results(self, experiment: Experiment) -> dict[str, Any] | None:
        results = read_results(self.folder) if self.folder else None
        return (
            results if results and results["config"]["trainer"]["max_steps"] == experiment.trainer.max_steps else None
        )


def _latest_in(folder: RunFolder) -> SavedCheckpoint | None:
    """The folder's latest checkpoint. Refuses a folder in which a run would overwrite someone else's files."""
    is_a_run = is_written_by_a_run(folder.config)
    for path in (folder.config, folder.results, folder.scores):
        if path.exists() and not is_a_run:
            raise ConfigError(f"A run would overwrite {path}. Rename it, or choose another --run_dir.")
    return next((read_checkpoint(path) for path in (folder.last, folder.best) if path.exists()), None)


def new_folder(experiment: Experiment) -> RunFolder:
    trainer = experiment.trainer
    environment: Any = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.num_nodes > 1 or (trainer.world_size > 1 and environment.creates_processes_externally):
        raise ConfigError("Processes that torchrun, SLURM or several nodes start need one --run_dir that all share.")
    return RunFolder.create_in(experiment.home)


def move_in(experiment: Experiment, folder: RunFolder, checkpoint: SavedCheckpoint | None) -> None:
    """Makes the folder that of an unfinished run with this config."""
    is_first_rank = experiment.trainer.is_global_zero
    if checkpoint is not None:
        record, best = checkpoint.record, best_so_far(checkpoint)
        is_own = checkpoint.path.parent.resolve() == folder.last.parent.resolve()
        # In its own folder best.ckpt may be ahead, after a kill between the two saves. Training catches up.
        if record.best_step is not None and best is None and not (is_own and folder.best.is_file()):
            record.best_step = record.best_accuracy = None
            record.validation_due = True
            experiment.say("No best.ckpt of this checkpoint lies beside it, so the best is chosen from here on.")
        if is_first_rank and not (is_own and folder.last.is_file() and folder.best.is_file()):
            record.origin = record.origin if is_own else checkpoint.digest()
            adopt(folder, checkpoint, None if is_own and folder.best.is_file() else best)
    if is_first_rank:
        atomic_write(folder.config, dump_config(experiment.config).encode())
        set_results_aside(folder)
