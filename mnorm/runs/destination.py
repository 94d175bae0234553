"""Chooses the run directory and the checkpoint to resume from."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnorm.config.files import is_written_by_a_run, read_config
from mnorm.config.parser import ParsedConfig, parse
from mnorm.config.request import Layer, Request
from mnorm.config.roles import setting
from mnorm.config.settings import Config
from mnorm.config.superseded import release_of
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import SavedCheckpoint, read_checkpoint
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import Result, read_results

RUN_DIR_VARIABLE = "_MNORM_RUN_DIR"  # tells the ranks that Lightning starts which folder rank 0 made


@dataclass
class Destination:
    """`folder` is None if the run needs a new one, and `checkpoint` is None if training starts at step 0."""

    folder: RunFolder | None
    checkpoint: SavedCheckpoint | None

    @classmethod
    def of(cls, run_dir: Path | None, ckpt_path: Path | None) -> "Destination":
        if path := run_dir or os.environ.get(RUN_DIR_VARIABLE):
            folder: RunFolder | None = RunFolder(Path(path))
        else:
            # Any checkpoint but a run's last starts a new folder, so that later progress is never overwritten.
            folder = RunFolder.of_last_checkpoint(ckpt_path) if ckpt_path else None
        own = _latest_checkpoint(folder) if folder else None
        given = read_checkpoint(ckpt_path) if ckpt_path else None
        if folder is None or own is None or given is None:
            return cls(folder, own or given)
        is_the_same = (own.step, own.record.config) == (given.step, given.record.config)
        if not is_the_same and own.record.origin != given.digest():
            raise ConfigError(
                f"{folder.path} holds a run at step {own.step}, which {given.path} would overwrite. Leave out "
                "--ckpt_path to resume that run, or choose another --run_dir."
            )
        return cls(folder, own)

    def parse(self, request: Request, always_from_stored: bool = False) -> ParsedConfig:
        """The run's stored settings are the base, unless there is a config file. That is compared with them later."""
        if self.checkpoint is not None:
            saved, source = self.checkpoint.record.config, self.checkpoint.path
        elif self.folder is not None and self.folder.config.is_file():
            saved, source = read_run_config(self.folder), self.folder.config
        else:
            return parse(request)
        if always_from_stored or not request.has_config_file:
            return parse(request, Layer.stored(saved, source))
        parsed = parse(request)
        release = release_of(saved, source, parsed)
        return parsed if release is None else parse(request.with_presets_of(release))

    def refuse_other_experiment(self, parsed: ParsedConfig) -> None:
        folder, checkpoint, config = self.folder, self.checkpoint, parsed.config
        if checkpoint is not None:
            saved = parsed.with_defaults(checkpoint.record.config, checkpoint.path)
            # An extension may be shortened again, but not to below the first length or the steps already taken.
            first_length = min([saved.max_steps, *(old["from"] for old in checkpoint.record.extensions)])
            conditions = {
                "trainer.max_steps": config.max_steps >= max(first_length, checkpoint.step + 1),
                # In domain generalization, the images of one pass share their moments.
                "trainer.accumulate_grad_batches": parsed.components.data_module.setting != "domains",
            }
            advice = (
                "A run resumes with the same settings, or with a higher trainer.max_steps; without --config it uses "
                "its stored ones. For another experiment, choose another --run_dir and no --ckpt_path."
            )
            config.refuse_changes_from(
                saved, lambda key: setting(key).may_change_on_resume and conditions.get(key, True), advice
            )
        if folder is not None and folder.config.is_file() and not (folder.last.exists() or folder.best.exists()):
            saved = parsed.with_defaults(read_run_config(folder), folder.config)
            config.refuse_changes_from(saved, lambda _: False, f"{folder.path} is taken: choose another --run_dir.")

    def finished_result(self, config: Config) -> Result | None:
        result = read_results(self.folder) if self.folder else None
        return result if result and result.config.max_steps == config.max_steps else None


def read_run_config(folder: RunFolder) -> Config:
    try:
        return Config.from_dict(read_config(folder.config))
    except KeyError as error:
        raise ConfigError(f"{folder.config} has no {error}. Restore the file, or choose another --run_dir.") from error


def _latest_checkpoint(folder: RunFolder) -> SavedCheckpoint | None:
    """Also refuses a folder in which a run would overwrite someone else's files."""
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
    return RunFolder.create_in(experiment.default_dir)
