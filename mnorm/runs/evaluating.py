"""`mnorm.evaluate`: scores a checkpoint, which brings its own settings."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from mnorm.config.parser import parse
from mnorm.config.request import ConfigLike, Layer, PathLike, Request, as_path
from mnorm.config.seeds import seeded_globally
from mnorm.errors import ConfigError, check_choice
from mnorm.runs.checkpoint_files import SavedCheckpoint, read_checkpoint
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import lightning_contained
from mnorm.runs.results import Result, read_results
from mnorm.runs.scoring import save, score
from mnorm.runs.workers import call_in_worker, needs_worker

STAGES = {"test": "test", "val": "validate"}  # Lightning's name for each split's pass


def evaluate(
    ckpt_path: PathLike | Result,
    split: Literal["test", "val"] = "test",
    *,
    config: ConfigLike = None,
    run_dir: PathLike | None = None,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Scores a checkpoint with its stored settings. It never changes the checkpoint's run.

    Args:
        ckpt_path: The checkpoint, or a result that has one.
        split: test or val.
        config: YAML files with settings to change.
        run_dir: A new folder for results.json and scores.csv. Without it nothing is written.
        trust: The modules from which the checkpoint may import its plug-ins.
        flags: Settings as on the command line. They override all others.
        settings: The config's top-level keys, with the settings that may differ from training.

    Example:
        >>> evaluate(result.checkpoint, data={"shots": 5, "eval_seed": 1}).accuracy
    """
    check_choice("split", split, STAGES)
    if (path := as_path(ckpt_path.checkpoint if isinstance(ckpt_path, Result) else ckpt_path)) is None:
        raise ConfigError("There are no weights to score. Give --ckpt_path <run>/checkpoints/best.ckpt.")
    return run_evaluation(Request.of(config, settings, flags, trust), path, split, as_path(run_dir))


@lightning_contained()
def run_evaluation(request: Request, ckpt_path: Path, split: Literal["test", "val"], run_dir: Path | None) -> Result:
    checkpoint = read_checkpoint(ckpt_path)
    parsed = parse(request, Layer.stored(checkpoint.record.config, ckpt_path))
    saved = parsed.with_defaults(checkpoint.record.config, ckpt_path)
    advice = f"They must stay as in training. `mnorm {STAGES[split]}` needs no --config."
    parsed.config.refuse_changes_from(saved, parsed.may_change_at_test, advice)
    folder = None if run_dir is None else RunFolder(run_dir)
    if folder is not None and any(path.exists() for path in (folder.config, folder.results, folder.scores)):
        raise ConfigError(f"{folder.path} already holds a run or a result. Choose a new --run_dir for this one.")
    if needs_worker(parsed.config):
        parsed.check()
        return call_in_worker(partial(run_evaluation, request, ckpt_path, split, run_dir))

    its_run = RunFolder.of_checkpoint(ckpt_path)
    its_result = read_results(its_run) if its_run else None
    with seeded_globally(parsed.config.seed_everything):
        experiment = Experiment(parsed, run_dir, trains=False)
        _prepare(experiment, split, checkpoint)
        folder = folder if experiment.trainer.is_global_zero else None
        with folder.locked() if folder else nullcontext():
            with experiment.running():
                scored = score(experiment, split, checkpoint.record, checkpoint.step)
            result = replace(
                _with_later_extensions(scored.result, its_result),
                trained_with={key: old for key, (old, _) in parsed.config.changes_from(saved).items()},
                of_unfinished_run=its_run is not None and its_result is None,
                run_dir=run_dir,
                checkpoint=ckpt_path,
            )
            if folder is not None:
                save(experiment, folder, scored._replace(result=result))
    experiment.print(*filter(None, [scored.mistakes]), result)
    return result


def _prepare(experiment: Experiment, split: Literal["test", "val"], checkpoint: SavedCheckpoint) -> None:
    """Also refuses held-out images that the checkpoint was trained on, under whatever names."""
    data, saved = experiment.data, checkpoint.record.protocol
    if (state := checkpoint.content.get(type(data).__qualname__)) is not None:  # Lightning's key for a data module
        data.load_state_dict(state)
    experiment.prepare(STAGES[split], checkpoint)
    data.refuse_seen_images(split)
    if data.protocol().fingerprint != saved.fingerprint:
        experiment.print("Note: these images are not those of the checkpoint's run (other files, sources or size).")
        if state is None:
            experiment.print(
                "WARNING: this checkpoint does not list its training images, so it cannot be checked that the "
                "held-out ones are not among them."
            )


def _with_later_extensions(result: Result, of_its_run: Result | None) -> Result:
    """An extension that found no better weights has left best.ckpt as it was, so best.ckpt does not know of it."""
    if of_its_run is None or of_its_run.step != result.step:
        return result
    trainer = result.config.trainer | {"max_steps": of_its_run.config.max_steps}
    return replace(result, extensions=of_its_run.extensions, config=replace(result.config, trainer=trainer))
