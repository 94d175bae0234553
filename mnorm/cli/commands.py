"""Each command as a call of the Python interface. Whatever needs torch is imported inside the command."""

import sys
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import mnorm
from mnorm.cli.listing import listing
from mnorm.config.files import dump_config, read_value
from mnorm.errors import Stopped
from mnorm.text import command_line, encodable, show

DOUBTFUL_SHOWN = 20


def run_fit(options: Namespace, flags: list[str]) -> None:
    if _shows_config(options, flags):
        return
    from mnorm.config.request import Request
    from mnorm.sweeps.each_target import asks_for_all

    try:
        arguments = {"run_dir": options.run_dir, "test": options.test == "true", "trust": options.trust}
        if options.ckpt_path is None and asks_for_all(Request.of(options.config, {}, flags, options.trust)):
            mnorm.fit_each_target(options.config, **arguments, flags=flags)
        else:
            mnorm.fit(options.config, **arguments, ckpt_path=options.ckpt_path, flags=flags)
    except Stopped as stopped:
        from pytorch_lightning.utilities import rank_zero_only

        again = [word for name in options.config or [] for word in ("--config", name)]
        again += [word for module in options.trust for word in ("--trust", module)]
        again += [] if options.test == "true" else ["--test", "false"]
        again += [*flags, *(["--run_dir", str(stopped.run_dir)] if stopped.run_dir else [])]
        rank_zero_only(show)(f"{stopped} To resume: mnorm fit {command_line(*again)}", file=sys.stderr)
        raise


def run_test(options: Namespace, flags: list[str], split: Literal["test", "val"] = "test") -> None:
    if not _shows_config(options, flags, overrides_checkpoint=True):
        mnorm.evaluate(
            options.ckpt_path, split, config=options.config, run_dir=options.run_dir, trust=options.trust, flags=flags
        )


def run_validate(options: Namespace, flags: list[str]) -> None:
    run_test(options, flags, "val")


def run_sweep(options: Namespace, flags: list[str]) -> None:
    arguments = {
        key: getattr(options, key) for key in ("sweep_dir", "index", "dry_run", "launcher", "jobs", "select", "trust")
    }
    try:
        mnorm.sweep(options.file, **arguments, flags=flags)
    except Stopped:
        print("The sweep is stopped. The same command resumes it.", file=sys.stderr)
        raise


def run_report(options: Namespace, flags: list[str]) -> None:
    mnorm.report(
        *options.folders,
        baseline=options.baseline,
        output=options.output,
        validation=options.validation,
        select=options.select,
        pool_precisions=options.pool_precisions,
    )


def run_adapt(options: Namespace, flags: list[str]) -> None:
    from mnorm.config.plugins import Plugins
    from mnorm.inference.models import load_model
    from mnorm.inference.site_folder import SiteFolder

    folder = SiteFolder(options.output, has_labels=options.labelled is not None)
    folder.check([options.model, options.site, options.source, options.labelled])
    overrides = {key: getattr(options, key) for key in ("image_size", "crop", "mean", "std")}
    model = load_model(options.model, Plugins(options.trust), options.architecture, overrides)
    arguments = {key: getattr(options, key) for key in ("device", "site", "source", "labelled")}
    with _warnings_as_notes():
        classifier = mnorm.Classifier(model.with_classes(options.classes), **arguments, data=_data_settings(flags))
        show(*folder.write(classifier, options.site, options.skip_broken))


def run_predict(options: Namespace, flags: list[str]) -> None:
    from data_modules.errors import truncated_list
    from mnorm.inference.files import check_predictions_path, write_predictions

    check_predictions_path(options.output, [options.support, options.site, options.ckpt_path, *options.images])
    with _warnings_as_notes():
        classifier = _classifier(options, flags, options.device)
        rows = classifier.predict(
            *options.images, batch_size=options.batch_size, skip_broken=options.skip_broken, top_k=options.top_k
        )
    write_predictions(options.output, rows)
    count, classes = len({row.path for row in rows}), truncated_list(classifier.classes)
    show(f"Classified {count:,} image(s) as {classes}. The table is in {options.output}.")
    doubts = Counter({row.path: row.doubt for row in rows}.values())
    if doubts["unsure"] or doubts["unlike"]:
        show(
            f"Its `doubt` column marks {doubts['unsure']:,} as `unsure` (low confidence), "
            f"and {doubts['unlike']:,} as `unlike` (far from every class)."
        )


def run_export(options: Namespace, flags: list[str]) -> None:
    from data_modules.errors import truncated_list
    from mnorm.inference.exporting import check_export_path

    check_export_path(options.output, [options.support, options.site, options.ckpt_path])
    with _warnings_as_notes():
        classifier = _classifier(options, flags, "cpu")
    classifier.export(options.output)
    if options.output.suffix.lower() == ".ckpt":
        show(f"Wrote {options.output}. It predicts, tests and adapts as the original does, but cannot resume training.")
        return
    classes = truncated_list(classifier.classes)
    show(f"Wrote {options.output}, for the classes {classes}. Its outputs match the classifier's.")


def run_data(options: Namespace, flags: list[str]) -> None:
    from mnorm.config.request import Request
    from mnorm.runs.data_check import check_data, preset_for

    if flags and not flags[0].startswith("-"):
        options.config = [preset_for(flags.pop(0)), *(options.config or [])]
    options.run_dir = options.ckpt_path = None
    if not _shows_config(options, flags):
        check_data(Request.of(options.config, {}, flags, options.trust), options.download, options.mirror)


def run_list(options: Namespace, flags: list[str]) -> None:
    show(listing(options.topic))


def _data_settings(flags: list[str]) -> dict[str, Any]:
    from mnorm.config.request import read_flags

    data: dict[str, Any] = {}
    for key, value in read_flags(flags):
        name, _, entry = key.removeprefix("data.").partition(".")
        if entry:
            data.setdefault(name, {})[entry] = value
        else:
            data[name] = read_value(value, key) if isinstance(value, str) else value
    return data


def _classifier(options: Namespace, flags: list[str], device: str) -> "mnorm.Classifier":
    """It also prints what became of a site, and without a checkpoint what the examples say of each other."""
    keys = ("ckpt_path", "support", "site", "source", "pretrained", "architecture", "image_size", "trust")
    arguments = {key: getattr(options, key) for key in keys}
    classifier = mnorm.Classifier(**arguments, device=device, data=_data_settings(flags))
    if classifier.adapted is not None:
        show(f"Looked at {len(classifier.adapted.site_sample.images):,} image(s) of the site. {classifier.adapted}")
    if classifier.leave_one_out is not None:
        accuracy, (low, high), n, doubtful = classifier.leave_one_out
        show(
            f"Expected accuracy: {accuracy:.0%} (95% confidence interval {low:.0%} to {high:.0%}), "
            f"by leave-one-out over {n:,} distinct examples."
        )
        for path, label, likelier, probability in doubtful[:DOUBTFUL_SHOWN]:
            show(f"  Mislabelled? {path} is given as {label}, but looks like {likelier} ({probability:.0%}).")
        if len(doubtful) > DOUBTFUL_SHOWN:
            show(f"  {len(doubtful) - DOUBTFUL_SHOWN:,} more may be mislabelled. See `Classifier.leave_one_out`.")
    elif options.ckpt_path is None:
        show(
            "The accuracy cannot be estimated. That needs a class with two examples that are not copies or from one "
            "group, and weights that were not trained on any example."
        )
    return classifier


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """They name other people's files, which Python would print unescaped."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
        yield
    for note in notes or ():
        show(f"Note: {note.message}", file=sys.stderr)


def _shows_config(options: Namespace, flags: list[str], overrides_checkpoint: bool = False) -> bool:
    """Carries out --print_config or --help_all, if one was given."""
    if not (options.print_config or options.help_all):
        return False
    from mnorm.config.request import Request
    from mnorm.runs.resuming import ResumePoint

    if options.help_all and not (options.config or options.run_dir or options.ckpt_path):
        options.config = ["generated_fewshot.yaml"]
        print("These are the settings of generated_fewshot.yaml. Add --config to see those of another.\n")
    start = ResumePoint.of(None if overrides_checkpoint else options.run_dir, options.ckpt_path)
    parsed = start.parse(Request.of(options.config, {}, flags, options.trust), overrides_checkpoint)
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")  # else a file made of it needs escapes
    text = parsed.help() if options.help_all else dump_config(replace(parsed.config, preset=None), is_unicode)
    print(encodable(text, sys.stdout), end="")
    return True
