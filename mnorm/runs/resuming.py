"""Prepares a checkpoint, and the folder that it goes on in, for resuming."""

from dataclasses import asdict
from typing import Any

from mnorm.runs.checkpoint_files import RECORD_KEY, SavedCheckpoint, read_checkpoint, write_checkpoint
from mnorm.runs.folder import RunFolder


def start_between_updates(checkpoint: dict[str, Any], passes: int) -> None:
    """Rewrites Lightning's loop counters as a function of the step alone.

    They depend on the hook in which a checkpoint was saved, and would shift the validations and logs of a
    resumed run against those of an unbroken one.
    """
    loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    counts = {
        "epoch_progress": 0,
        "epoch_loop.batch_progress": step * passes,
        "epoch_loop.val_loop.batch_progress": 0,
    }
    for name, count in counts.items():
        for scope in ("total", "current"):
            loop[name][scope] = dict.fromkeys(loop[name][scope], count)
        if "is_last_batch" in loop[name]:
            loop[name]["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def best_so_far(checkpoint: SavedCheckpoint) -> SavedCheckpoint | None:
    """The best checkpoint of the run up to this one: itself, or the best.ckpt that lies beside it."""
    record = checkpoint.record
    if record.best_step == checkpoint.step:
        return checkpoint
    if (path := checkpoint.path.with_name("best.ckpt")).is_file():
        best = read_checkpoint(path)
        if (best.step, best.record.best_accuracy) == (record.best_step, record.best_accuracy):
            return best
    return None


def adopt(folder: RunFolder, checkpoint: SavedCheckpoint, best: SavedCheckpoint | None) -> None:
    """Makes a checkpoint from elsewhere the latest of `folder`."""
    if best is not None:
        write_checkpoint(folder.best, best.content)
    write_checkpoint(folder.last, checkpoint.content | {RECORD_KEY: asdict(checkpoint.record)})
