import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import mnorm as library
from mnorm.config.parser import parse
from mnorm.config.presets import SWEEPS, presets
from mnorm.sweeps.grid import read_sweep
from tests.command import DOMAINS, FEW_SHOT, assert_same_run, checkpoint, results
from tests.data_modules import trees
from tests.runs.processes import Process

NORMS = "grid: {model.norm: [metabn, tbn]}\n"
HOME = Path("lightning_logs", "grid")


def sweep(text):
    Path("grid.yaml").write_text(text)
    return "sweep grid.yaml"


def test_a_cell_is_the_run_that_fit_would_give_and_is_not_run_twice(mnorm, sweeps_in_process):
    command = sweep("model: {lr: 1e-2}\ngrid: {model: {norm: [metabn, tbn]}, kl: {'off': {model.kl_weight: 0}}}")
    assert "2 new" in mnorm(command, FEW_SHOT, "--dry_run")
    assert not HOME.exists()
    mnorm(command, FEW_SHOT, "--index 1")
    mnorm("fit", FEW_SHOT, "--model.norm tbn --model.lr 0.01 --model.kl_weight 0 --run_dir alone")
    assert_same_run(HOME / "kl=off,norm=tbn", "alone")
    assert "1 new, 1 done" in mnorm(command, FEW_SHOT)
    assert "2 done" in mnorm(command, FEW_SHOT)
    assert len(sweeps_in_process) == 2


def test_further_tests_follow_an_extension(mnorm, sweeps_in_process):
    command = sweep("grid: {model.norm: [metabn]}\ntests: {data.shots: [1, 2]}")
    mnorm(command, FEW_SHOT, "--model.lr 0")  # all validations tie, so the latest is the best
    run, test = HOME / "norm=metabn", HOME / "norm=metabn" / "tests" / "shots=2"
    assert list(test.parent.iterdir()) == [test]
    assert (results(test)["protocol"]["shots"], results(test)["trained_with"]) == (2, {"data.shots": 1})
    mnorm(command, FEW_SHOT, "--model.lr 0 --trainer.max_steps 6")
    assert results(test)["checkpoint"]["step"] == results(run)["checkpoint"]["step"] == 6

    assert "model.lr: 0.0 -> 0.1" in mnorm.refused(command, FEW_SHOT, "--model.lr 0.1 --dry_run")


def test_an_extension_that_finds_nothing_better_stays_one_row(mnorm, sweeps_in_process):
    command, run = sweep("grid: {model.norm: [metabn]}\ntests: {data.shots: [2]}"), HOME / "norm=metabn"
    mnorm(command, FEW_SHOT)
    for name in ("best", "last"):
        saved = checkpoint(run, name)
        saved["mnorm_run"]["best_accuracy"] = 2.0  # not to be bettered
        torch.save(saved, run / "checkpoints" / f"{name}.ckpt")
    mnorm(command, FEW_SHOT, "--trainer.max_steps 6")
    assert results(run)["checkpoint"]["step"] <= 4
    assert "1 done" in mnorm(command, FEW_SHOT, "--trainer.max_steps 6 --dry_run")
    assert sweeps_in_process == ["run_fit", "run_evaluation"] * 2
    out = mnorm("report", HOME)
    assert "extended_at" not in out
    assert "All runs: max_steps=6" in out


def test_a_finished_sweep_does_not_pass_for_one_on_other_images(mnorm, sweeps_in_process):
    command = sweep(f"config: folder_domains.yaml\nmodel.pretrained: null\ndata.target: a\n{NORMS}")
    small = "--model.norm cbn --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1 --data.root"
    for root, images in (("first", 4), ("moved", 4), ("other", 5)):
        trees.tree(Path(root), "abc", classes=2, images=images)
        status, _, err = mnorm.run(command, small, root)
        assert (status, "not those that this run began with" in err) == ((2, True) if root == "other" else (0, False))
    assert results(HOME / "norm=cbn")["config"]["model"]["pretrained"] is None
    trees.save(Path("first/b/class 00/0.png"), "replaced")
    assert "not those that this run began with" in mnorm.refused(command, small, "first")
    assert sweeps_in_process == ["run_fit"]


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_continues_past_failures_and_names_them(mnorm, request, in_process):
    if in_process:
        request.getfixturevalue("sweeps_in_process")
    command = sweep("grid: {x: {typo: {model.norm: nope}, wide: {data.ways: 99}, fine: {}}}")
    status, out, err = mnorm.run(command, FEW_SHOT.replace("--data.ways 3", ""), "--data.classes 25")
    assert status == 1
    assert "2 failed, 1 done" in out
    assert "Failed: 0 x=typo" in err
    assert "Failed: 1 x=wide: The train split has" in err
    assert results(HOME / "x=fine")["n"] == 7


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_that_is_out_of_time_stops_the_sweep(mnorm, request, in_process):
    if in_process:
        request.getfixturevalue("sweeps_in_process")
    status, _, err = mnorm.run(sweep(NORMS), FEW_SHOT, "--trainer.max_time 00:00:00:00")
    assert (status, "The sweep is stopped" in err) == (124, True)
    assert "1 resume, 1 new" in mnorm("sweep grid.yaml", FEW_SHOT, "--dry_run")


def test_a_cell_that_another_sweep_holds_is_left_to_it(mnorm, sweeps_in_process):
    with FileLock(HOME / "norm=metabn" / ".sweep.lock"):
        assert "1 running elsewhere, 1 done" in mnorm(sweep(NORMS), FEW_SHOT)
    assert not (HOME / "norm=metabn" / "config.yaml").exists()


@pytest.mark.slow
def test_a_sweep_on_omniglot_that_is_cut_and_resumed_gives_the_report(mnorm, real_data):
    command = sweep("config: omniglot_protonet.yaml\n" + NORMS)
    flags = "--trainer.max_steps 40 --trainer.val_check_interval 4 --data.train_ways 5 --data.val_episodes 2"
    flags = [flags, "--model.filters 8 --data.test_episodes 10 --data.root", real_data]
    with Process(command, *flags) as process:
        process.wait_for(HOME / "norm=metabn" / "checkpoints" / "last.ckpt")
        process.popen.send_signal(signal.SIGTERM)
        assert "The sweep is stopped" in process.finish(143)
    assert not (HOME / "norm=tbn").exists()
    with Process(command, *flags) as process:
        assert "resumed at step" in process.finish()
    report = mnorm("report", HOME, "--baseline metabn")
    assert f"{100 * results(HOME / 'norm=tbn')['accuracy']:.2f}" in report
    assert "98.4 ± 0.2" in report


def test_names_from_users_reach_the_run_and_stay_inside_the_sweep(mnorm, sweeps_in_process):
    trees.tree(Path("images"), ["2019", "a b,c=d", "x"], classes=2, images=4)
    command = sweep("config: folder_domains.yaml\ngrid: {data.target: ['2019', 'a b,c=d'], ../x: {../..: {}}}")
    small = "--model.pretrained null --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1"
    mnorm(command, small, "--data.root images --model.filters 4")
    assert sorted(results(run)["protocol"]["target"] for run in HOME.iterdir()) == ["2019", "a b,c=d"]


def test_a_config_is_found_beside_the_sweep(mnorm):
    Path("study").mkdir()
    Path("study/base.yaml").write_text(mnorm("fit", DOMAINS, "--print_config"))
    Path("study/grid.yaml").write_text("config: base.yaml\ngrid: {seed_everything: [0]}")
    assert "3 new" in mnorm("sweep study/grid.yaml --seed_everything [4,5,6] --dry_run")
    Path("study/grid.yaml").write_text("extends: base.yaml\ngrid: {seed_everything: [0]}")
    assert "1 new" in mnorm("sweep study/grid.yaml --dry_run")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("model: {lr: 1}", "", "grid must hold"),
        ("grid: {model.norm: tbn}", "", "needs a list"),
        ("grid: {model.norm: [tbn, tbn]}", "", "a value twice"),
        ("grid: {norm: [tbn, cbn]}", "", "not a config key"),
        ("grid: {x: {a: {norm: tbn}}}", "", "norm is neither"),
        ("grid: {x: {a: {data.shots: 1}, A: {data.shots: 2}}}", "--index 0", "same run"),
        ("grid: {x: {a: {model.lr: 1}, A: {model.lr: 2}}}", "", "one folder"),
        ("grid: {x: {a: {}}}", "--x b", "one or a list of: a"),
        ("grid: {model.nrom: [tbn]}", "", "nrom"),
        ("grid: {model.norm: [dson]}", "", "dson"),
        (NORMS + "test: {data.shots: [1]}", "", "test.data.shots is neither"),
        (NORMS + "tests: {model.lr: [1]}", "", "model.lr"),
        (NORMS, "--index 2", "from 0 to 1"),
        (NORMS, "--run_dir x", "--sweep_dir"),
        ("grid: {data.target: [yes, no]}", "", "Put quotes around"),
    ],
)
def test_refusals(mnorm, text, flags, message):
    assert message in mnorm.refused(sweep(text), FEW_SHOT, flags)
    assert not HOME.exists()


def axes(count):
    """That many axes of ten values."""
    keys = "seed_everything model.lr model.kl_weight model.filters model.weight_decay data.ways data.shots data.queries"
    return "{" + ", ".join(f"{key}: {[*range(2, 12)]}" for key in [*keys.split(), "data.eval_seed"][:count]) + "}"


@pytest.mark.parametrize("text", [f"grid: {axes(9)}", f"grid: {axes(3)}\ntests: {axes(3)}"], ids=["runs", "tests"])
def test_a_grid_that_is_too_large_is_refused_before_it_is_expanded(mnorm, text):
    assert "may have 100,000 runs and tests" in mnorm.refused(sweep(text), "--config generated_fewshot.yaml --index 0")


def test_one_cell_of_a_large_grid_needs_no_other_to_be_parsed_or_compared(mnorm, monkeypatch):
    parsed, compared = [], []

    class Counted(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            compared.append(self)
            return int(self) == other

    grid = {key: [*map(Counted, range(1, 31))] for key in ("seed_everything", "data.eval_seed")}
    monkeypatch.setattr("mnorm.sweeps.jobs.parse", lambda request: parsed.append(request) or parse(request))
    library.sweep("generated_fewshot.yaml", grid=grid, index=899, dry_run=True)
    assert len(parsed) == 1
    assert len(compared) < 10 * 900  # each with each would be 400,000


@pytest.mark.parametrize("name", presets(SWEEPS))
def test_a_shipped_sweeps_last_cell_parses(mnorm, name):
    assert "1 new" in mnorm("sweep", name, f"--dry_run --index {len(read_sweep(name, {}, [])[1]) - 1}")


@pytest.mark.slow
@pytest.mark.parametrize("name", presets(SWEEPS))
def test_every_cell_of_a_shipped_sweep_parses(mnorm, name):
    assert "refused" not in mnorm("sweep", name, "--dry_run --seed_everything 0")
