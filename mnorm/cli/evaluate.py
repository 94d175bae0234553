"""`mnorm test` and `mnorm validate`: score a checkpoint, which brings its own settings."""

from contextlib import nullcontext
from typing import Any

from data_modules.batches import Split
from mnorm.algorithms import ALGORITHMS
from mnorm.cli.experiment import Experiment
from mnorm.cli.parsing import CommandLine, completed
from mnorm.cli.settings import changes, refuse_changes
from mnorm.errors import ConfigError
from mnorm.runs.checkpoint_files import SavedCheckpoint, read_checkpoint
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import describe_results, read_results, write_results
from mnorm.runs.stopping import Stopped

DATA_OPTIONS = (
    *("ways", "shots", "queries", "val_episodes", "test_episodes", "eval_seed", "eval_batch_size"),
    *("image_size", "skip_broken", "target", "val_sources", "test_sources"),
)
TRAINER_OPTIONS = ("precision", "limit_val_batches", "limit_test_batches", "accumulate_grad_batches")


def options_of_a_test(config: dict[str, Any]) -> list[str]:
    """The keys in which a test may differ from training."""
    return [
        *(f"data.{key}" for key in DATA_OPTIONS),
        *(f"trainer.{key}" for key in TRAINER_OPTIONS),
        *(f"model.{key}" for key in ALGORITHMS[config["algorithm"]].test_options),
    ]


def test(args: list[str]) -> int:
    return _evaluate("test", "test", args)


def validate(args: list[str]) -> int:
    return _evaluate("validate", "val", args)


def _evaluate(stage: str, split: Split, args: list[str]) -> int:
    command = CommandLine(stage, args)
    if command.ckpt_path is None:
        if command.wants_help:
            command.parse()
        raise ConfigError(f"mnorm {stage} needs trained weights: give --ckpt_path <run>/checkpoints/best.ckpt.")
    checkpoint = read_checkpoint(command.ckpt_path)
    parsed = command.parse(checkpoint)
    advice = f"They were fixed by its training, so leave them out. `mnorm {stage}` needs no --config."
    saved = completed(checkpoint.record.config, checkpoint.path)
    refuse_changes(saved, parsed.as_dict(), options_of_a_test(saved), advice)
    folder = None if command.run_dir is None else RunFolder(command.run_dir)
    if folder is not None and any(path.exists() for path in (folder.config, folder.results, folder.scores)):
        raise ConfigError(f"{folder.path} already holds a run or a result. Choose a new --run_dir for this one.")

    of_its_run = _of_its_run(checkpoint)

    experiment = Experiment(parsed, command.run_dir)
    experiment.prepare(stage, checkpoint)
    if experiment.data.protocol()["fingerprint"] != checkpoint.record.protocol.get("fingerprint"):
        experiment.say("Note: these images are not those of the checkpoint's run (other files, sources or size).")
    folder = folder if experiment.trainer.is_global_zero else None
    with folder.locked() if folder else nullcontext():
        try:
            with experiment.running():
                results = experiment.evaluate(split, checkpoint.record, checkpoint.step)
        except Stopped as stopped:
            return stopped.status
        results["trained_with"] = {key: old for key, (old, _) in changes(saved, experiment.config).items()}
        results["checkpoint"]["of_unfinished_run"] = of_its_run is None
        if of_its_run and of_its_run["checkpoint"]["step"] == checkpoint.step:
            # An extension that found nothing better has left best.ckpt as it was.
            results["extensions"] = of_its_run["extensions"]
            results["config"]["trainer"]["max_steps"] = of_its_run["config"]["trainer"]["max_steps"]
        if folder is not None and experiment.model.evaluation is not None:
            write_results(folder, results, experiment.model.evaluation)
    experiment.say(*describe_results(results))
    return 0


def _of_its_run(checkpoint: SavedCheckpoint) -> dict[str, Any] | None:
    """The results of the run in whose folder it lies: None if that is unfinished, and {} if it lies in none."""
    run = RunFolder.holding(checkpoint.path)
    return read_results(run) if run else {}
