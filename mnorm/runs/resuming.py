"""Where a run resumes, and the checks that it is still the same experiment, on the same images and weights."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pytorch_lightning.callbacks import WeightAveraging

from data_modules import DataModule, Protocol
from data_modules.errors import DataNotFound
from data_modules.storage.files import file_hash
from mnorm.backbones.pretrained import is_file
from mnorm.config.parser import ParsedConfig, parse, parse_resume, parse_test
from mnorm.config.request import Request
from mnorm.config.roles import rules_for
from mnorm.config.settings import Config, is_at_hand
from mnorm.errors import ConfigError
from mnorm.runs.checkpoints import (
    RECORD_KEY,
    RunRecord,
    SavedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import Result, read_results
from mnorm.runs.trainer import as_list, callback_names

RUN_DIR_VARIABLE = "_MNORM_RUN_DIR"  # tells the ranks that Lightning starts which folder rank 0 made
TRAINING_STATE = {"optimizer_states", "lr_schedulers", "loops", "callbacks", "epoch"}


@dataclass
class ResumePoint:
    """`folder` is None if the run needs a new one, and `checkpoint` is None if training starts at step 0."""

    folder: RunFolder | None
    checkpoint: SavedCheckpoint | None

    @classmethod
    def of(cls, run_dir: Path | None, ckpt_path: Path | None) -> "ResumePoint":
        folder = None
        if path := run_dir or os.environ.get(RUN_DIR_VARIABLE):
            folder = RunFolder(Path(path))
        elif ckpt_path is not None and ckpt_path.name == "last.ckpt":  # any other would overwrite later progress
            folder = RunFolder.of_checkpoint(ckpt_path)
        saved = [path for path in (folder.last, folder.best) if path.exists()] if folder else []
        in_folder = read_checkpoint(saved[0]) if saved else None
        given = read_checkpoint(ckpt_path) if ckpt_path else None
        if folder and in_folder and given:
            is_the_same = (in_folder.step, in_folder.record.config) == (given.step, given.record.config)
            if not is_the_same and in_folder.record.origin != file_hash(given.path):
                raise ConfigError(
                    f"{folder.path} holds a run at step {in_folder.step}, which {given.path} would overwrite. Leave "
                    "out --ckpt_path to resume that run, or choose another --run_dir."
                )
        return cls(folder, in_folder or given)

    def stored_config(self) -> tuple[Config, Path] | None:
        """A started run's settings, and the file that they come from."""
        if self.checkpoint is not None:
            return self.checkpoint.record.config, self.checkpoint.path
        if self.folder is not None and (written := self.folder.read_config()) is not None:
            return written, self.folder.config
        return None

    def parse(self, request: Request, for_test: bool = False) -> ParsedConfig:
        stored = self.stored_config()
        return parse(request) if stored is None else (parse_test if for_test else parse_resume)(request, *stored)

    def refuse_other_experiment(self, parsed: ParsedConfig) -> None:
        if (stored := self.stored_config()) is None:
            return
        config, saved = parsed.config, parsed.with_defaults(*stored)
        least_steps = saved.max_steps
        if self.checkpoint is not None:
            # An extension may be shortened again, but not to below the first length or the steps already taken.
            first_length = min([saved.max_steps, *(each["from"] for each in self.checkpoint.record.extensions)])
            least_steps = max(first_length, self.checkpoint.step + 1)
        conditions = {
            "trainer.max_steps": config.max_steps >= least_steps,
            # With fixed classes, the images of one pass share their moments.
            "trainer.accumulate_grad_batches": not parsed.components.data_module.has_fixed_classes,
        }
        advice = (
            "A run resumes with the same settings, or with a higher trainer.max_steps; without --config it uses "
            "its stored ones. For another experiment, choose another --run_dir and no --ckpt_path."
        )
        config.refuse_changes_from(
            saved, lambda key: rules_for(key).may_change_on_resume and conditions.get(key, True), advice
        )

    def finished_result(self, experiment: Experiment, test: bool) -> Result | None:
        """The folder's result, if nothing is left to do. It is refused if it came from other inputs."""
        config, ranks = experiment.config, experiment.trainer.world_size
        if self.folder is None or (result := read_results(self.folder)) is None:
            return None
        if self.stored_config() is None:
            raise ConfigError(f"{self.folder.results} is the result of a test. Choose another --run_dir for a run.")
        if result.config.max_steps != config.max_steps or (test and result.split != "test"):
            return None
        if self.checkpoint is not None and ranks > 1:  # one device may look at any result
            _refuse_other_ranks(self.checkpoint.record, ranks)
        if not refuse_other_inputs(experiment.parsed, result, experiment.data):
            experiment.print("Note: the data is not here, so it was not compared with this run's.")
        return result


def refuse_other_inputs(parsed: ParsedConfig, result: Result, data: DataModule | None = None) -> bool:
    """Refuses a finished result that came from other callbacks, weights or images than those of `parsed`.

    Returns whether the images were there to compare. A result can be read on a machine that lacks them.
    """
    config, callbacks = parsed.config, as_list(parsed.trainer_arguments()["callbacks"])
    recorded = {span["name"] for span in result.callbacks}
    if new := set(callback_names(callbacks, recorded)) - recorded:
        raise ConfigError(
            f"The run in {result.run_dir} is finished, and did not record the callback {', '.join(sorted(new))}. "
            "Leave it out to see the result, or choose another folder."
        )
    _refuse_other_weights(parsed, result.pretrained_sha256)
    paths = [path for key, path in config.flat().items() if rules_for(key).is_data_path and path is not None]
    has_new_path = config.has_other_data_path(result.config)
    if not has_new_path and not all(map(is_at_hand, paths)):
        return False
    try:
        if data is None:
            data = parsed.components.build_data(config)
            if result.run_dir is not None:
                RunFolder(result.run_dir).restore_images(data)
        refuse_other_images(data, config, result.protocol)
    except DataNotFound:
        if has_new_path:
            raise
        return False
    return True


def refuse_other_images(data: DataModule, config: Config, saved: Protocol) -> None:
    """Compares the images by content. If they are unchanged since they were last read, none is opened."""
    now = data.protocol()
    keys = ("fingerprint", "training_split", "split_fingerprint")
    if any(getattr(saved, key) not in (None, getattr(now, key)) for key in keys):
        raise ConfigError(
            f"The images of {config.data.get('root', config.dataset)} are not those that this run began with. "
            "Give the same images and lists, at any path, or start a new run in another folder."
        )


def _refuse_other_weights(parsed: ParsedConfig, saved: str | None) -> None:
    """A run does not need its pretrained weights again, so a file that is gone is no obstacle."""
    if saved is not None and _pretrained_sha256(parsed) not in (None, saved):
        raise ConfigError(
            f"{parsed.config.model.get('pretrained') or 'The backbone'} holds other weights than this run began with. "
            "To continue the run, give it the earlier ones. For these weights, start a run in another folder."
        )


def _pretrained_sha256(parsed: ParsedConfig) -> str | None:
    """The hash of the file of pretrained weights, or else of a trained backbone that was passed in Python."""
    if (name := parsed.config.model.get("pretrained")) is None:
        return parsed.weights_digest()
    if not is_file(name) or not (path := Path(name).expanduser()).is_file():
        return None
    status = path.stat()
    return _sha256(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=16)  # every cell of a sweep asks
def _sha256(path: Path, version_of_file: tuple[int, ...]) -> str:
    return file_hash(path)


def _refuse_other_ranks(record: RunRecord, ranks: int) -> None:
    if record.ranks not in (None, ranks):
        raise ConfigError(
            f"This run was trained on {record.ranks} device(s). With its norm and backbone, resuming on {ranks} would "
            f"change the result. Use {record.ranks} (--trainer.devices × --trainer.num_nodes), or another --run_dir."
        )


def open_record(experiment: Experiment, checkpoint: SavedCheckpoint | None) -> RunRecord:
    """The record with which a prepared experiment starts or resumes training."""
    config, ranks = experiment.config.stored(), experiment.trainer.world_size
    averages = any(isinstance(callback, WeightAveraging) for callback in experiment.callbacks)
    if averages and config.model.get("average_decay") is not None:
        raise ConfigError("WeightAveraging and model.average_decay both average the weights. Leave out one of them.")
    if checkpoint is None:
        digest = _pretrained_sha256(experiment.parsed)
        record = RunRecord(config, experiment.data.protocol(), pretrained_sha256=digest)
        record.pretrained_on_own_split = experiment.pretrained_on_own_split
    else:
        record = _resumed_record(experiment, checkpoint)

    step = checkpoint.step if checkpoint else 0
    if step < (config.trainer.get("min_steps", 0) if record.stop_requested else config.max_steps):
        _refuse_other_ranks(record, ranks)
        record.ranks = ranks if experiment.model.depends_on_ranks else None
        _record_callbacks(experiment, record, step)
    return record


def _resumed_record(experiment: Experiment, checkpoint: SavedCheckpoint) -> RunRecord:
    config, record = experiment.config.stored(), checkpoint.record
    if missing := TRAINING_STATE - checkpoint.content.keys():
        raise ConfigError(
            f"{checkpoint.path} has no {', '.join(sorted(missing))}, so training cannot resume from it. Give a "
            "checkpoint as the run wrote it."
        )
    callbacks = [*experiment.callbacks, *experiment.model.configure_callbacks()]
    if "current_model_state" in checkpoint.content and not any(isinstance(c, WeightAveraging) for c in callbacks):
        raise ConfigError(
            f"{checkpoint.path} was trained with WeightAveraging, and without it training would continue from the "
            "average. Give that callback again."
        )
    refuse_other_images(experiment.data, config, record.protocol)
    _refuse_other_weights(experiment.parsed, record.pretrained_sha256)
    if config.max_steps == record.config.max_steps:
        return replace(record, config=config)
    extension = {"step": checkpoint.step, "from": record.config.max_steps, "to": config.max_steps}
    return replace(record, config=config, extensions=[*record.extensions, extension], stop_requested=False)


def _record_callbacks(experiment: Experiment, record: RunRecord, step: int) -> None:
    """Callbacks are not stored, so a resume may have others. Reports keep such a run apart."""
    running = {span["name"]: span for span in record.callbacks if span["until_step"] is None}
    names = callback_names(experiment.callbacks, running)
    for name in sorted(running.keys() - names):
        running[name]["until_step"] = step
        experiment.print(f"Note: this run had the callback {name}, and resumes without it. Its result will say so.")
    added = [{"name": name, "from_step": step, "until_step": None} for name in names if name not in running]
    record.callbacks = [span for span in [*record.callbacks, *added] if span["from_step"] != span["until_step"]]


def adopt(experiment: Experiment, folder: RunFolder, checkpoint: SavedCheckpoint, record: RunRecord) -> None:
    """Makes `checkpoint` the folder's last.ckpt, with the best.ckpt that belongs to it."""
    is_own = checkpoint.path.parent.resolve() == folder.last.parent.resolve()
    # After a kill between the two saves, the folder's best.ckpt may be ahead of last.ckpt. Training catches up.
    has_own_best = is_own and folder.best.is_file()
    best = None if has_own_best else _best_so_far(checkpoint)
    if record.best_step is not None and best is None and not has_own_best:
        record.best_step = record.best_accuracy = None
        record.validation_due = True
        experiment.print("The run's best.ckpt is not beside this checkpoint, so a new best is chosen from this step.")
    if not is_own:
        record.origin = file_hash(checkpoint.path)
    if experiment.trainer.is_global_zero and not (has_own_best and folder.last.is_file()):
        if best is not None:
            write_checkpoint(best.content, folder.best)
        write_checkpoint(checkpoint.content | {RECORD_KEY: record.as_dict()}, folder.last)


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
