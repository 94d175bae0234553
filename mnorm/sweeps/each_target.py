"""`--data.target all`: leaves out each domain or site in turn, and prints one table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from data_modules.datasets.splits import find_name
from data_modules.settings.images import ImageDataModule
from mnorm.config.files import PathLike
from mnorm.config.parser import ParsedConfig, parse
from mnorm.config.request import ConfigLike, Request, as_path
from mnorm.config.roles import KeyRole, rules_for
from mnorm.errors import ConfigError, Stopped
from mnorm.norms import NormFactory
from mnorm.runs.data_check import suggesting_download
from mnorm.runs.evaluating import run_evaluation
from mnorm.runs.experiment import Experiment
from mnorm.runs.fitting import run_fit
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import lightning_contained
from mnorm.runs.process import call_in_worker, is_one_device, launched_as_ranks
from mnorm.runs.results import Result, archive_results, read_results
from mnorm.sweeps.grid import folder_name
from mnorm.text import command_line, show

ALL = "all"


class LeftOut(NamedTuple):
    """The results for one target. Only a run with site images can have one `without_site_images`."""

    result: Result
    without_site_images: Result | None


@lightning_contained()
def fit_each_target(
    config: ConfigLike = None,
    *,
    run_dir: PathLike | None = None,
    test: bool = True,
    trust: str | Iterable[str] = (),
    flags: Sequence[str] = (),
    **settings: Any,
) -> dict[str, LeftOut]:
    """Calls `fit` with each domain as the target, but for those of `data.sources`. Calling it again resumes.

    It takes the arguments of `fit`. `run_dir` gets a run folder for each target.

    Example:
        >>> fit_each_target("folder_sites.yaml", data={"root": "labs"})["bccd"].result.balanced_accuracy
    """
    request = Request.of(config, settings, flags, trust)
    parsed = parse(_with_target(request, ALL))
    if launched_as_ranks():
        raise ConfigError("--data.target all starts its own processes. Run it without torchrun, or in one SLURM task.")
    experiment = Experiment(parsed, None, trains=False)
    targets = _targets(experiment)
    given = as_path(run_dir)
    for target in targets:
        if given is None or not RunFolder(given / folder_name({"target": target})).config.exists():
            _check_data(_with_target(request, target), experiment)
    folder = given or RunFolder.create_in(experiment.default_dir).path
    if RunFolder(folder).config.exists():
        raise ConfigError(f"{folder} holds a single run. Choose another --run_dir for --data.target all.")

    left_out = {}
    try:
        for number, target in enumerate(targets, 1):
            show(f"\nTarget {number} of {len(targets)}: {target}")
            path = folder / folder_name({"target": target})
            result = _call(parsed, partial(run_fit, _with_target(request, target), path, None, test))
            left_out[target] = LeftOut(result, _without_site_images(parsed, result, path))
    except Stopped as stopped:
        raise Stopped(stopped.status, stopped.step, folder) from None
    show(
        "",
        *_table(left_out),
        f"The runs are in {folder}. For all their scores: {command_line('mnorm', 'report', folder)}",
    )
    return left_out


@lightning_contained()
def asks_for_all(request: Request) -> bool:
    """A domain that is really called all can still be held out."""
    if str(request.latest().get("data.target")).lower() != ALL:
        return False
    return find_name(ALL, _domains(Experiment(parse(request), None, trains=False))) is None


def _with_target(request: Request, target: str) -> Request:
    return replace(request, layers=[*request.layers, *request.with_only({"data.target": target}).layers])


def _domains(experiment: Experiment) -> list[str]:
    if not isinstance(experiment.data, ImageDataModule):
        raise ConfigError(f"The domains of {experiment.config.dataset} are not known. Name one as --data.target.")
    with suggesting_download(experiment.parsed):
        return experiment.data.scanned.domain_names


def _targets(experiment: Experiment) -> list[str]:
    names = _domains(experiment)
    sources = {find_name(source, names) for source in experiment.config.data.get("sources") or ()}
    if len(names) < 2 or len(sources - {None}) == len(names):
        raise ConfigError(
            "--data.target all needs two domains or more, and one that is not among --data.sources. "
            "To train on all that there are, set --data.target none."
        )
    return [name for number, name in enumerate(names) if number not in sources]


def _check_data(request: Request, of_all: Experiment) -> None:
    """A target that cannot be trained for is refused before any other is, while the settings can still change."""
    parsed = parse(request)
    data = parsed.components.build_data(parsed.config)
    if isinstance(data, ImageDataModule) and isinstance(of_all.data, ImageDataModule):
        data.scanned = of_all.data.scanned
    data.check_shares(of_all.trainer.world_size, of_all.trainer.accumulate_grad_batches)
    data.setup("fit")


def _call(parsed: ParsedConfig, job: Callable[[], Result]) -> Result:
    """Lightning starts further ranks by running the command again, which would then go through all targets."""
    return job() if is_one_device(parsed.config.trainer.get("devices")) else call_in_worker(job)


def _without_site_images(parsed: ParsedConfig, result: Result, path: Path) -> Result | None:
    norm = NormFactory(parsed.request.plugins.load("model.norm", result.config.norm))
    if result.split != "test" or not result.protocol.site_images or norm.kind.needs_support:
        return None
    folder = RunFolder(path / "tests" / folder_name({"site_images": "0"}))
    if (earlier := read_results(folder)) is not None and earlier.config.max_steps == result.config.max_steps:
        return earlier
    archive_results(folder)  # that from before an extension
    # A checkpoint brings the experiment's settings, but not those of the machine.
    changes = {
        key: value
        for key, value in parsed.config.flat().items()
        if rules_for(key).role in (KeyRole.MACHINE, KeyRole.FREE)
    }
    request = parsed.request.with_only(changes | {"data.site_images": 0})
    return _call(parsed, partial(run_evaluation, request, RunFolder(path).best, "test", folder.path))


def _table(left_out: dict[str, LeftOut]) -> list[str]:
    """In the score that chose the checkpoints, so that the columns can be compared."""
    first = next(iter(left_out.values())).result
    scores: dict[str, dict[str, float | None]] = {}
    margins: dict[tuple[str, str], float] = {}
    for target, (result, without) in left_out.items():
        scores[target] = {"within the sources": result.val_accuracy}
        for test in (test for test in (without, result) if test is not None and test.split == "test"):
            title = f"target, {test.protocol.site_text}".removesuffix(", ")
            scores[target][title] = test.score
            if interval := test.balanced_interval if test.is_balanced else test.interval:
                margins[target, title] = 100 * (interval[1] - interval[0]) / 2
    frame = 100 * pd.DataFrame(scores, dtype=float).T
    summary = pd.DataFrame({"Mean": frame.apply(fmean), "Worst": frame.min()}).T
    texts = pd.concat([frame, summary]).map("{:.1f}".format)
    for place, margin in margins.items():
        texts.loc[place] += f" ± {margin:4.1f}"

    lines = [
        f"{first.metric.replace('_', ' ').capitalize()} in %, with each domain left out in turn:",
        texts.to_string(),
        "The column 'within the sources' is the validation score, which was also used to choose the checkpoint.",
    ]
    if first.split == "test":
        unit = first.group_unit or first.unit
        lines.append(
            f"± is the 95% interval over the target's {unit}s. The worst target is {frame.iloc[:, -1].idxmin()}."
        )
    return lines + [f"{target}: {result.failure}." for target, (result, _) in left_out.items() if result.failure]
