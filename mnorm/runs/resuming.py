"""Prepares a run folder for training, and the run's record for resuming."""

from data_modules import DataModule, Protocol
from mnorm.config.files import dump_config
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import RECORD_KEY, RunRecord, SavedCheckpoint, read_checkpoint, write_checkpoint
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import archive_results
from mnorm.writing import atomic_write


def refuse_other_images(data: DataModule, config: Config, saved: Protocol) -> None:
    """Compares the images by content. If they are unchanged since they were last read, none is opened."""
    data.read_as(saved)
    now = data.protocol()
    keys = ("fingerprint", "training_split", "split_fingerprint")
    if any(getattr(saved, key) not in (None, getattr(now, key)) for key in keys):
        raise ConfigError(
            f"The images of {config.data.get('root', config.dataset)} are not those that this run began with. "
            "Give the same images and lists, at any path, or start a new run in another folder."
        )


def record_for(experiment: Experiment, checkpoint: SavedCheckpoint | None) -> RunRecord:
    """A new record, or the checkpoint's, with any extension noted."""
    config = experiment.config.stored()
    if checkpoint is None:
        return RunRecord(config, experiment.data.protocol())
    record = checkpoint.record
    refuse_other_images(experiment.data, config, record.protocol)
    if config.max_steps != record.config.max_steps:
        record.extensions.append({"step": checkpoint.step, "from": record.config.max_steps, "to": config.max_steps})
    record.config = config
    return record


def prepare_run_dir(experiment: Experiment, folder: RunFolder, checkpoint: SavedCheckpoint | None) -> None:
    """Writes config.yaml, archives an earlier result, and copies in a checkpoint that comes from elsewhere."""
    if checkpoint is not None:
        _adopt(experiment, folder, checkpoint)
    if experiment.trainer.is_global_zero:
        atomic_write(folder.config, dump_config(experiment.config).encode())
        archive_results(folder)


def _adopt(experiment: Experiment, folder: RunFolder, checkpoint: SavedCheckpoint) -> None:
    """Makes `checkpoint` the folder's last.ckpt, with the best.ckpt that belongs to it."""
    record, best = checkpoint.record, _best_so_far(checkpoint)
    is_own = checkpoint.path.parent.resolve() == folder.last.parent.resolve()
    # After a kill between the two saves, the folder's best.ckpt may be ahead of last.ckpt. Training catches up.
    has_own_best = is_own and folder.best.is_file()
    if record.best_step is not None and best is None and not has_own_best:
        record.best_step = record.best_accuracy = None
        record.validation_due = True
        experiment.print("This checkpoint's best.ckpt is not beside it, so the best is chosen from here on.")
    if experiment.trainer.is_global_zero and not (has_own_best and folder.last.is_file()):
        record.origin = record.origin if is_own else checkpoint.digest()
        if best is not None and not has_own_best:
            write_checkpoint(folder.best, best.content)
        write_checkpoint(folder.last, checkpoint.content | {RECORD_KEY: record.as_dict()})


def _best_so_far(checkpoint: SavedCheckpoint) -> SavedCheckpoint | None:
    """The run's best checkpoint up to this one: itself, or the best.ckpt beside it."""
    record = checkpoint.record
    if record.best_step == checkpoint.step:
        return checkpoint
    if (path := checkpoint.path.with_name("best.ckpt")).is_file():
        best = read_checkpoint(path)
        if (best.step, best.record.best_accuracy) == (record.best_step, record.best_accuracy):
            return best
    return None
