"""`mnorm fit`: starts or resumes a run, trains, and tests the best checkpoint."""

import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mnorm.cli.config_files import dump_config
from mnorm.cli.experiment import Experiment
from mnorm.cli.parsing import CommandLine
from mnorm.cli.settings import experiment_of, refuse_changes
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import RunRecord, SavedCheckpoint, read_checkpoint
from mnorm.runs.folder import RunFolder, write_whole
from mnorm.runs.results import describe_results, read_results, write_results
from mnorm.runs.resuming import adopt, best_so_far
from mnorm.runs.saving import SaveCheckpoints
from mnorm.runs.stopping import Stopped
from mnorm.runs.tensorboard import LogFirstBatch, RunLogger

RUN_DIR_VARIABLE = "_MNORM_RUN_DIR"  # tells the ranks that Lightning starts which folder rank 0 made


def fit(args: list[str]) -> int:
    command = CommandLine("fit", args)
    folder, checkpoint = _find_run(command)
    if folder and not checkpoint and not command.config_files and folder.config.is_file():
        command.config_files = [folder.config]
    # With --config the command stands alone, as it did the first time, and is compared with the saved one.
    experiment = Experiment(command.parse(None if command.config_files else checkpoint))
    if checkpoint is not None:
        _refuse_other_experiment(experiment, checkpoint)
    if experiment.config["trainer"].get("fast_dev_run"):
        return _try_one_batch(experiment)
    if folder is not None and _report_if_finished(experiment, folder, checkpoint):
        return 0

    with ExitStack() as stack:
        is_first_rank = experiment.trainer.is_global_zero
        experiment.prepare("fit", checkpoint)
        record = _record(experiment, checkpoint)
        if folder is None:
            folder = _new_folder(experiment, command)
            os.environ[RUN_DIR_VARIABLE] = str(folder.path)
            stack.callback(os.environ.pop, RUN_DIR_VARIABLE)
        if is_first_rank:
            stack.enter_context(folder.locked())
        _enter(experiment, folder, checkpoint)

        stack.enter_context(experiment.stop.listening())
        try:
            _train_and_test(experiment, folder, record, checkpoint)
        except Stopped as stopped:
            if is_first_rank:
                where = "in the test" if stopped.saved_step is None else f"and saved at step {stopped.saved_step}"
                resume = f"mnorm fit --ckpt_path {shlex.quote(str(folder.last))}"
                print(f"Stopped {where}. To go on: {resume}", file=sys.stderr)
            return stopped.status
    return 0


def _find_run(command: CommandLine) -> tuple[RunFolder | None, SavedCheckpoint | None]:
    """The folder to work in, unless it is to be a new one, and the checkpoint to go on from, if any."""
    run_dir = command.run_dir or os.environ.get(RUN_DIR_VARIABLE)
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    own = read_checkpoint(folder.last) if folder and folder.last.is_file() else None
    if command.ckpt_path is None:
        return folder, own
    given = read_checkpoint(command.ckpt_path)
    if folder is None or own is None:
        # Any checkpoint but a run's latest starts a new folder, so that later progress is never overwritten.
        return folder or RunFolder.ending_at(command.ckpt_path), given
    if (own.step, own.record.config) != (given.step, given.record.config):
        raise ConfigError(
            f"{folder.path} holds a run at step {own.step}, which {given.path} would overwrite. Leave out "
            "--ckpt_path to go on with that run, or choose another --run_dir."
        )
    return folder, own


def _refuse_other_experiment(experiment: Experiment, checkpoint: SavedCheckpoint) -> None:
    saved = checkpoint.record.config
    is_extended = experiment.trainer.max_steps >= saved["trainer"]["max_steps"]
    advice = (
        "A run can be resumed as it was, or with a higher trainer.max_steps. Without --config, it takes its own "
        "settings. For another experiment, choose another --run_dir and no --ckpt_path."
    )
    refuse_changes(saved, experiment.config, ["trainer.max_steps"] if is_extended else [], advice)


def _report_if_finished(experiment: Experiment, folder: RunFolder, checkpoint: SavedCheckpoint | None) -> bool:
    if (results := read_results(folder)) is None:
        return False
    if checkpoint is None or not folder.last.is_file():
        refuse_changes(results["config"], experiment.config, [], f"{folder.path} is taken: choose another --run_dir.")
    if results["config"]["trainer"]["max_steps"] != experiment.trainer.max_steps:
        return False
    experiment.say("This run is finished. A higher --trainer.max_steps would extend it.")
    _report(experiment, folder, results)
    return True


def _try_one_batch(experiment: Experiment) -> int:
    experiment.prepare("fit", None)
    experiment.trainer.fit(experiment.model, experiment.data)
    experiment.trainer.test(experiment.model, experiment.data, verbose=False)
    experiment.say("fast_dev_run: training, validation and test all ran. Nothing was saved.")
    return 0


def _record(experiment: Experiment, checkpoint: SavedCheckpoint | None) -> RunRecord:
    config, protocol = experiment_of(experiment.config), experiment.data.protocol()
    if checkpoint is None:
        return RunRecord(config, protocol)
    record = checkpoint.record
    if record.protocol["fingerprint"] != protocol["fingerprint"]:
        raise ConfigError(
            f"The images at {config['data'].get('root')} are not those that this run began with. "
            "Set --data.root to a copy of those, or start a new run."
        )
    before, after = record.config["trainer"]["max_steps"], config["trainer"]["max_steps"]
    if after != before:
        record.extensions.append({"step": checkpoint.step, "from": before, "to": after})
    record.config = config
    return record


def _new_folder(experiment: Experiment, command: CommandLine) -> RunFolder:
    trainer, config = experiment.trainer, experiment.config
    environment: Any = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.world_size > 1 and (trainer.num_nodes > 1 or environment.creates_processes_externally):
        raise ConfigError("Processes that torchrun, SLURM or several nodes start need one --run_dir that all share.")
    home = Path(config["trainer"].get("default_root_dir", "lightning_logs"))
    name = "_".join(config[key] for key in ("dataset", "algorithm")) + f"_{config['model']['norm']}"
    return RunFolder.create_in(home / name)


def _enter(experiment: Experiment, folder: RunFolder, checkpoint: SavedCheckpoint | None) -> None:
    """Makes the folder that of an unfinished run with this config."""
    if checkpoint is not None and checkpoint.path.resolve() != folder.last.resolve():
        if (best := best_so_far(checkpoint)) is None:
            checkpoint.record.best_step = checkpoint.record.best_accuracy = None
            checkpoint.record.validation_due = True
            experiment.say("No best.ckpt of this checkpoint lies beside it, so the best is chosen from here on.")
        if experiment.trainer.is_global_zero:
            adopt(folder, checkpoint, best)
    if experiment.trainer.is_global_zero:
        write_whole(folder.config, dump_config(experiment.config).encode())
        folder.results.unlink(missing_ok=True)
        folder.scores.unlink(missing_ok=True)


def _train_and_test(
    experiment: Experiment, folder: RunFolder, record: RunRecord, checkpoint: SavedCheckpoint | None
) -> None:
    trainer, model, data, config = experiment.trainer, experiment.model, experiment.data, experiment.config
    step = checkpoint.step if checkpoint else 0
    saver = SaveCheckpoints(folder, record, checkpoint, experiment.stop, 60 * config["save_minutes"])
    trainer.callbacks += [LogFirstBatch(), saver]  # type: ignore[attr-defined]
    if config["trainer"].get("logger") is not False:
        trainer.loggers = [RunLogger(folder.path, step), *trainer.loggers]

    start = f"weights {config['model']['pretrained'] or 'random'}" if not checkpoint else f"resumed at step {step}"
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
