import math
from pathlib import Path
from statistics import fmean

import pytest
from scipy.stats import kstest

import mnorm as library
from mnorm.sweeps.search import RANDOM_TRIALS, Search
from tests.command import DOMAINS, FEW_SHOT, assert_same_run, results, words
from tests.sweeps.test_sweep import HOME, sweep

SPACE = {"model.lr": {"log": [1e-4, 1e-1]}, "data.augment": ["basic", "styles"], "model.filters": {"int": [2, 4]}}
RATES = "search: {trials: 3, space: {model.lr: {log: [1e-3, 1e-1]}}}\n"


def trials(cell):
    return [results(path.parent) for path in sorted(Path(HOME, cell).glob("trial=*/results.json"))]


def best(scores):
    return max(range(len(scores)), key=lambda number: (scores[number], number))


def test_the_draws_follow_their_distributions_and_their_seeds():
    search = Search.read({"trials": 1, "space": SPACE})
    drawn = [search.draw(SPACE, 0, number, []) for number in range(200)]
    assert kstest([math.log10(values["model.lr"]) for values in drawn], "uniform", (-4, 3)).pvalue > 0.01
    assert len({(values["data.augment"], values["model.filters"]) for values in drawn}) == 6
    assert search.draw(SPACE, 0, 7, []) == drawn[7]
    assert search.draw(SPACE, 1, 7, []) != drawn[7]
    assert Search.read({"trials": 1, "seed": 1}).draw(SPACE, 0, 7, []) != drawn[7]


def test_a_norms_own_settings_change_no_shared_draw_and_a_fixed_one_is_not_searched():
    search = Search.read({"trials": 1, "space": SPACE, "by_norm": {"metanorm": {"model": {"kl_weight": [0.1, 1]}}}})
    shared, own = (search.draw(search.space_for("protonet", norm, ()), 0, 3, []) for norm in ("frozen", "metanorm"))
    assert own.pop("model.kl_weight") in (0.1, 1)
    assert own == shared
    assert search.space_for("protonet", "metanorm", {"model.kl_weight": 0}) == SPACE


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_no_trial_repeats_another_while_untried_values_are_left(sampler):
    search, earlier = Search.read({"trials": 9, "sampler": sampler}), []
    space = {"model.lr": [1e-4, 1e-3, 1e-2, 1e-1], "model.filters": {"int": [1, 2]}}
    for number in range(9):
        values = search.draw(space, 0, number, earlier)
        earlier.append((values, values["model.lr"]))
    assert len({(values["model.lr"], values["model.filters"]) for values, _ in earlier[:8]}) == 8


def test_tpe_comes_nearer_to_the_best_rate_than_random_draws():
    distances, space = {}, {"model.lr": SPACE["model.lr"]}
    for sampler in ("random", "tpe"):
        search, earlier = Search.read({"trials": 30, "sampler": sampler}), []
        for number in range(30):
            values = search.draw(space, 0, number, earlier)
            earlier.append((values, 1 - abs(math.log10(values["model.lr"]) + 3) / 3))
        distances[sampler] = fmean(1 - score for _, score in earlier[10:])
    assert distances["tpe"] < 0.75 * distances["random"]


@pytest.mark.slow
def test_only_the_chosen_trial_is_tested_and_a_search_can_be_extended(mnorm, sweeps_in_process):
    command = sweep(RATES + "grid: {model.norm: [metabn]}\ntests: {data.shots: [2]}")
    assert "--select source_validation" in mnorm(command, FEW_SHOT)
    found = trials("norm=metabn")
    chosen = best([trial["checkpoint"]["val_accuracy"] for trial in found])
    assert [trial["split"] for trial in found] == ["test" if number == chosen else "val" for number in range(3)]
    assert [path.parent.name for path in HOME.glob("*/*/tests")] == [f"trial={chosen}"]
    rate = found[chosen]["config"]["model"]["lr"]
    assert f"chose trial={chosen}, with model.lr={rate}" in mnorm(command, FEW_SHOT, "--dry_run")
    mnorm("fit", FEW_SHOT, f"--model.norm metabn --model.lr {rate} --run_dir alone")
    assert_same_run(HOME / "norm=metabn" / f"trial={chosen}", "alone")

    assert "1 new, 1 done" in mnorm(command, FEW_SHOT, "--model.weight_decay [0.1,0] --dry_run")
    assert "1 done, 1 new" in mnorm(command, FEW_SHOT, "--seed_everything [0,1] --dry_run")

    mnorm(command, FEW_SHOT, "--search.trials 4 --select oracle")
    assert [trial["split"] for trial in trials("norm=metabn")] == ["test"] * 4
    assert [trial["config"] for trial in trials("norm=metabn")[:3]] == [trial["config"] for trial in found]
    assert "search.trials" in mnorm.refused(command, FEW_SHOT)
    assert "model.lr" in mnorm.refused(command, FEW_SHOT, "--search.trials 4 --search.seed 1")


@pytest.mark.slow
def test_leaving_one_source_out_never_reads_the_target(mnorm, sweeps_in_process):
    sweep(RATES.replace("3,", "2,", 1) + "grid: {model.norm: [cbn]}")
    (result,) = library.sweep("grid.yaml", select="leave_one_out", flags=words([DOMAINS, "--trainer.max_steps 2"]))
    sources, scores = set(result.protocol.sources), []
    for trial in sorted(HOME.glob("*/trial=*")):
        folds = [results(fold) for fold in trial.glob("fold=*")]
        assert sorted(fold["protocol"]["target"] for fold in folds) == sorted(sources)
        for fold in folds:
            assert set(fold["protocol"]["sources"]) == sources - {fold["protocol"]["target"]}
            assert fold["config"]["model"] == results(trial)["config"]["model"]
        scores.append(fmean(fold["accuracy"] for fold in folds))
    assert result.run_dir.name == f"trial={best(scores)}"
    assert sorted(trial["split"] for trial in trials("norm=cbn")) == ["test", "val"]


def test_a_diverged_trial_counts_as_tried_and_a_failed_one_holds_back_the_choice(mnorm, sweeps_in_process, monkeypatch):
    command = sweep("search: {trials: 4, seed: 1, space: {model.lr: [1e30, 0.01]}}\ngrid: {model.norm: [none]}")
    (blocker := HOME / "norm=none" / "trial=3" / "scores.csv").parent.mkdir(parents=True)
    blocker.write_text("mine")
    assert "trial=3" in mnorm.refused(command, FEW_SHOT)
    assert {trial["split"] for trial in trials("norm=none")} == {"val"}
    blocker.unlink()
    mnorm(command, FEW_SHOT)
    assert len(sweeps_in_process) == 4 + 2
    assert len(trials("norm=none")) < 4
    assert [trial["config"]["model"]["lr"] for trial in trials("norm=none") if trial["split"] == "test"] == [0.01]


@pytest.mark.slow
def test_tpe_gives_the_same_trials_however_it_is_cut(mnorm, sweeps_in_process):
    command = f"{sweep(RATES + 'grid: {model.norm: [metabn]}')} {FEW_SHOT} --search.sampler tpe --search.trials"
    for count in (2, RANDOM_TRIALS + 1, RANDOM_TRIALS + 2):
        mnorm(command, str(count))
    cut = trials("norm=metabn")
    HOME.rename("cut")
    mnorm(command, str(RANDOM_TRIALS + 2))
    assert [trial["config"] for trial in trials("norm=metabn")] == [trial["config"] for trial in cut]
    assert len(cut) == RANDOM_TRIALS + 2
