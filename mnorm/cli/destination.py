"""Where `mnorm fit` works, what it goes on from, and whether it may."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from mnorm.cli.config_files import dump_config, is_written_by_a_run, read_config
from mnorm.cli.experiment import Experiment
from mnorm.cli.parsing import CommandLine, completed
from mnorm.cli.settings import refuse_changes
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import SavedCheckpoint, read_checkpoint
from mnorm.runs.folder import RunFolder, write_whole
from mnorm.runs.results import read_results
from mnorm.runs.resuming import adopt, best_so_far

RUN_DIR_VARIABLE = "_MNORM_RUN_DIR"  # tells the ranks that Lightning starts which folder rank 0 made


class Destination(NamedTuple):
    """The folder to work in, unless it is to be a new one, and the checkpoint to go on from, if any."""

    folder: RunFolder | None
    checkpoint: SavedCheckpoint | None

    @classmethod
    def of(cls, command: CommandLine) -> "Destination":
        run_dir = command.run_dir or os.environ.get(RUN_DIR_VARIABLE)
        folder = None if run_dir is None else RunFolder(Path(run_dir))
        if folder is not None and folder.config.is_file() and not is_written_by_a_run(folder.config):
            raise ConfigError(f"A run would overwrite {folder.config}. Rename it, or choose another --run_dir.")
        own = read_checkpoint(folder.last) if folder and folder.last.is_file() else None
        if command.ckpt_path is None:
            return cls(folder, own)
        given = read_checkpoint(command.ckpt_path)
        if folder is None or own is None:
            # Any checkpoint but a run's latest starts a new folder, so that later progress is never overwritten.
            return cls(folder or RunFolder.ending_at(command.ckpt_path), given)
        if (own.step, own.record.config) != (given.step, given.record.config):
            raise ConfigError(
                f"{folder.path} holds a run at step {own.step}, which {given.path} would overwrite. Leave out "
                "--ckpt_path to go on with that run, or choose another --run_dir."
            )
        return cls(folder, own)

    def refuse_other_experiment(self, experiment: Experiment) -> None:
        folder, checkpoint = self
        if checkpoint is not None:
            saved = completed(checkpoint.record.config, checkpoint.path)
            is_extended = experiment.trainer.max_steps >= saved["trainer"].get("max_steps", 0)
            advice = (
                "A run goes on as it was, or with a higher trainer.max_steps; without --config it takes its own "
                "settings. For another experiment, choose another --run_dir and no --ckpt_path."
            )
            refuse_changes(saved, experiment.config, ["trainer.max_steps"] * is_extended, advice)
        if folder is None or folder.last.is_file():
            return
        if folder.config.is_file():
            saved = completed(read_config(folder.config), folder.config)
            refuse_changes(saved, experiment.config, [], f"{folder.path} is taken: choose another --run_dir.")
        elif folder.results.exists():
            raise ConfigError(f"A run would overwrite {folder.results}. Choose another --run_dir.")

    def finished_results(self, experiment: Experiment) -> dict[str, Any] | None:
        results = None if self.folder is None else read_results(self.folder)
        return (
            results if results and results["config"]["trainer"]["max_steps"] == experiment.trainer.max_steps else None
        )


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
        best, is_own = best_so_far(checkpoint), checkpoint.path.resolve() == folder.last.resolve()
        # In its own folder best.ckpt may be ahead, after a kill between the two saves. Training catches up.
        if checkpoint.record.best_step is not None and best is None and not (is_own and folder.best.is_file()):
            checkpoint.record.best_step = checkpoint.record.best_accuracy = None
            checkpoint.record.validation_due = True
            experiment.say("No best.ckpt of this checkpoint lies beside it, so the best is chosen from here on.")
        if is_first_rank and not is_own:
            adopt(folder, checkpoint, best)
    if is_first_rank:
        write_whole(folder.config, dump_config(experiment.config).encode())
        folder.results.unlink(missing_ok=True)
        folder.scores.unlink(missing_ok=True)
