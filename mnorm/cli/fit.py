"""`mnorm fit`: starts or resumes a run, trains, and tests the best checkpoint."""

import os
import shlex
import sys
from contextlib import ExitStack
from typing import Any

from mnorm.cli.destination import RUN_DIR_VARIABLE, Destination, move_in, new_folder
from mnorm.cli.experiment import Experiment
from mnorm.cli.parsing import CommandLine
from mnorm.cli.settings import experiment_of, names_other_files
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import RunRecord, SavedCheckpoint, read_checkpoint
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import describe_results, write_results
from mnorm.runs.saving import SaveCheckpoints
from mnorm.runs.stopping import Stopped
from mnorm.runs.tensorboard import LogDataWait, LogFirstBatch, RunLogger, quiet_writer_thread


def fit(args: list[str]) -> int:
    command = CommandLine("fit", args)
    destination = Destination.of(command)
    folder, checkpoint = destination.folder, destination.checkpoint
    if folder and not checkpoint and not command.config_files and folder.config.is_file():
        command.config_files = [folder.config]
    # With --config the command stands alone, as it did the first time, and is compared with the saved one.
    experiment = Experiment(
        command.parse(None if command.config_files else checkpoint), folder.path if folder else None
    )
    if experiment.config["trainer"].get("fast_dev_run"):
        return _try_one_batch(experiment)
    destination.refuse_other_experiment(experiment)
    if folder and (results := destination.finished_results(experiment)):
        if names_other_files(results["config"], experiment.config):
            _refuse_other_images(experiment, results["protocol"])
        experiment.say("This run is finished. A higher --trainer.max_steps would extend it.")
        _report(experiment, folder, results)
        return 0

    experiment.prepare("fit", checkpoint)
    record = _record(experiment, checkpoint)
    with ExitStack() as stack:
        if folder is None:
            folder = new_folder(experiment)
            os.environ[RUN_DIR_VARIABLE] = str(folder.path)
            stack.callback(os.environ.pop, RUN_DIR_VARIABLE)
        if experiment.trainer.is_global_zero:
            stack.enter_context(folder.locked())
        move_in(experiment, folder, checkpoint)
        try:
            with experiment.running(), quiet_writer_thread():
                _train_and_test(experiment, folder, record, checkpoint)
        except Stopped as stopped:
            if experiment.trainer.is_global_zero:
                where = "in the test" if stopped.saved_step is None else f"and saved at step {stopped.saved_step}"
                print(f"Stopped {where}. To go on: {command.again_in(folder.path)}", file=sys.stderr)
            return stopped.status
    return 0


def _try_one_batch(experiment: Experiment) -> int:
    experiment.prepare("fit", None)
    experiment.trainer.fit(experiment.model, experiment.data)
    experiment.trainer.test(experiment.model, experiment.data, verbose=False)
    experiment.say("fast_dev_run: training, validation and test all ran. Nothing was saved.")
    return 0


def _refuse_other_images(experiment: Experiment, saved: dict[str, Any]) -> None:
    protocol = experiment.data.protocol()
    if any(saved.get(key) != protocol[key] for key in ("fingerprint", "training_split")):
        raise ConfigError(
            f"The images at {experiment.config['data'].get('root')} are not those that this run began with. "
            "Set --data.root and --data.lists to copies of those, or start a new run in another folder."
        )


def _record(experiment: Experiment, checkpoint: SavedCheckpoint | None) -> RunRecord:
    config, protocol = experiment_of(experiment.config), experiment.data.protocol()
    if checkpoint is None:
        return RunRecord(config, protocol)
    record = checkpoint.record
    _refuse_other_images(experiment, record.protocol)
    before, after = record.config["trainer"]["max_steps"], config["trainer"]["max_steps"]
    if after != before:
        record.extensions.append({"step": checkpoint.step, "from": before, "to": after})
    record.config = config
    return record


def _train_and_test(
    experiment: Experiment, folder: RunFolder, record: RunRecord, checkpoint: SavedCheckpoint | None
) -> None:
    trainer, model, data, config = experiment.trainer, experiment.model, experiment.data, experiment.config
    step = checkpoint.step if checkpoint else 0
    saver = SaveCheckpoints(folder, record, checkpoint, experiment.stop, 60 * config["save_minutes"])
    trainer.callbacks += [LogFirstBatch(), saver, LogDataWait()]  # type: ignore[attr-defined]
    if config["trainer"].get("logger") is not False:
        trainer.loggers = [RunLogger(folder.path, step), *trainer.loggers]

    start = f"resumed at step {step}" if checkpoint else f"weights {config['model']['pretrained'] or 'random'}"
    device = f"{trainer.world_size} × {trainer.strategy.root_device.type}"
    experiment.say(f"Model: {config['algorithm']}, {model.architecture}, {model.norm.name}; {start}; {device}")
    experiment.say(f"Run folder: {folder.path}")

    if checkpoint is not None and record.validation_due:
        trainer.fit_loop.load_state_dict(checkpoint.content["loops"]["fit_loop"])  # sets the step for the logs
        trainer.validate(model, data, verbose=False)
    trainer.fit(model, data, ckpt_path=checkpoint.path if checkpoint else None, weights_only=True)

    best = read_checkpoint(folder.best)
    record.best_step, record.best_accuracy = best.step, best.record.best_accuracy
    experiment.load_weights(best)
    results = experiment.evaluate("test", record, best.step)
    if trainer.is_global_zero and model.evaluation is not None:
        write_results(folder, results, model.evaluation)
    _report(experiment, folder, results)


def _report(experiment: Experiment, folder: RunFolder, results: dict[str, Any]) -> None:
    path = shlex.quote(str(folder.path))
    experiment.say(*describe_results(results), f"The run is in {path}. For its curves: tensorboard --logdir {path}")
