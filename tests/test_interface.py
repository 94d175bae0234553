"""`fit`, `evaluate`, `sweep` and `report` in Python do what the commands do, and leave the caller's process alone."""

import json
import logging
import os
import signal
import warnings
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import mnorm as library
from tests.command import FEW_SHOT, assert_same_run, results, words
from tests.runs.faults import Poison, Signal

PRESET, *FLAGS = words([FEW_SHOT])[1:]
KEYWORDS = {
    "model": {"filters": np.int64(4)},
    "data": {"image_size": 16, "classes": 20, "images_per_class": 4, "ways": 3, "shots": 1, "queries": 2}
    | {"train_queries": 2, "val_episodes": 3, "test_episodes": 7},
    "trainer": {"max_steps": 4, "val_check_interval": 2},
}
pytestmark = pytest.mark.usefixtures("mnorm")


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    level = logging.getLogger("pytorch_lightning").level
    variables = {name: value for name, value in os.environ.items() if name.startswith(("PL_", "_MNORM"))}
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        handlers,
        level,
        variables,
        [*warnings.filters],
    )


def test_fit_and_evaluate_give_the_commands_run(mnorm):
    mnorm.trained(FEW_SHOT, "command")
    before = process_state()
    result = library.fit(PRESET, **KEYWORDS)
    assert process_state() == before
    assert_same_run(result.run_dir, "command")
    stored = results("command")
    assert (result.accuracy, result.ci95, result.n) == (stored["accuracy"], stored["ci95"], 7)
    assert (result.checkpoint, result.protocol.ways) == (result.run_dir / "checkpoints" / "best.ckpt", 3)
    assert library.fit(run_dir=result.run_dir) == result  # read back from its files

    assert library.evaluate(result, trainer={"deterministic": True}).accuracy == result.accuracy
    assert not torch.are_deterministic_algorithms_enabled()
    assert library.evaluate(result.checkpoint, "val").accuracy == result.val_accuracy
    other = library.evaluate(result.checkpoint, data={"eval_seed": 1}, run_dir="other")
    assert (other.trained_with, other.run_dir) == ({"data.eval_seed": 0}, Path("other"))
    assert other.cross_entropy == results("other")["cross_entropy"] != result.cross_entropy


def test_a_stop_is_raised_and_the_same_call_resumes(mnorm):
    with pytest.raises(library.Stopped, match="saved at step 2") as stopped:
        library.fit(PRESET, flags=FLAGS, run_dir="run", trainer={"callbacks": [Signal(1, name="SIGINT")]})
    assert (stopped.value.status, stopped.value.step, stopped.value.run_dir) == (130, 2, Path("run"))
    library.fit(PRESET, flags=FLAGS, run_dir="run", trainer={"logger": pl.loggers.CSVLogger("csv")})
    mnorm.trained(FEW_SHOT, "unbroken")
    assert_same_run("run", "unbroken")
    assert "val/accuracy" in next(Path("csv").rglob("metrics.csv")).read_text()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"model": {"nrom": "cbn"}}, library.ConfigError, "keyword arguments.*nrom"),
        ({"norm": "cbn"}, library.ConfigError, "keyword arguments.*norm"),
        ({"model": torch.nn.Identity()}, library.ConfigError, "takes a dict"),
        ({"model": {"norm": torch.nn.Identity}}, library.ConfigError, "subclass of mnorm.norms.Norm"),
        ({"model": {"lr": torch.ones(())}}, library.ConfigError, "model.lr is stored"),
        ({"trainer": {"max_time": "soon"}}, library.ConfigError, "DD:HH:MM:SS"),
        ({"data": {"train_ways": 50}}, library.DataError, "--data.train_ways"),
        ({"trainer": {"callbacks": Poison(0)}}, library.RunError, "stopped being finite"),
    ],
)
def test_errors_have_their_types(keywords, error, message):
    with pytest.raises(error, match=message):
        library.fit(PRESET, flags=FLAGS, **keywords)


def test_keywords_join_a_presets_norm_options_and_flags_come_last():
    config = library.load_config(
        "folder_fewshot.yaml",
        model={"norm": "metanorm", "norm_options": {"hidden": 8}, "lr": 1},
        data={"root": Path("a")},
        flags=["--model.lr=2"],
    )
    assert (config.model["norm_options"], config.model["lr"]) == ({"scope": "example", "hidden": 8}, 2)
    assert config.data["root"] == str(Path("a").absolute())


def test_sweep_and_report(sweeps_in_process, capsys):
    def sweep(**keywords):
        grid = {"model.norm": ["metabn", "tbn"], "seed_everything": range(2)}
        return library.sweep(PRESET, grid=grid, tests={"data.shots": [2]}, **KEYWORDS, **keywords)

    assert sweep(dry_run=True) == []
    done = sweep(seed_everything=1)
    assert [(r.config.norm, r.config.seed_everything, r.protocol.shots) for r in done] == [
        (norm, 1, shots) for norm in ("metabn", "tbn") for shots in (1, 2)
    ]
    assert done[1].checkpoint == done[0].checkpoint
    assert sweep(dry_run=True) == done

    report = library.report(done, baseline="metabn", output=Path("table.md"))
    tbn, metabn = (row for row in report.rows if "1-shot" in row.column)
    assert (metabn.accuracy, tbn.accuracy) == pytest.approx((done[0].accuracy, done[2].accuracy))
    assert tbn.difference == pytest.approx(done[2].accuracy - done[0].accuracy)
    figure = f"{100 * done[2].accuracy:.2f}"
    assert all(figure in text for text in (capsys.readouterr().out, Path("table.md").read_text(), report._repr_html_()))
    rows = library.report("lightning_logs", validation=True).rows
    assert {row.accuracy for row in rows} == {None}
    assert {row.val_accuracy for row in rows} == {result.val_accuracy for result in done[::2]} | {None}


@pytest.mark.slow
def test_a_notebook_with_its_own_classes_two_devices_and_a_sweep(monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, ipykernel does not show what other processes print
    cells = [
        Path(__file__).with_name("config").joinpath("mine.py").read_text(),
        "import mnorm\n"
        "run = dict(algorithm=Tempered, dataset=Patterns(), trainer={'max_steps': 2, 'precision': 64})\n"
        "run['data'] = {'image_size': 8, 'ways': 2, 'queries': 2, 'batch_size': 2, 'test_episodes': 4}\n"
        "run['model'] = {'backbone': Net(), 'norm': MixNorm, 'temperature': 2.0}\n"
        "one = mnorm.fit('folder_fewshot.yaml', run_dir='one', **run)",
        "two = mnorm.fit('folder_fewshot.yaml', flags=['--trainer.devices=2', '--trainer.accelerator=cpu'], **run)\n"
        "assert (two.hardware['devices'], two.accuracy) == (2, one.accuracy)",
        "del run['model']['norm']\n"
        "done = mnorm.sweep('folder_fewshot.yaml', grid={'model.norm': [MixNorm, 'in']}, **run)\n"
        "assert done[0].accuracy == one.accuracy",
        "mnorm.report(done, baseline='in')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert "__main__.MixNorm" in notebook.cells[-1].outputs[-1]["data"]["text/html"]
    assert "Test accuracy" in json.dumps(notebook.cells[2].outputs)
