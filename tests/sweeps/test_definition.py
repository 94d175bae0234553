from pathlib import Path

import pytest

import mnorm as library
from mnorm.config.files import SWEEPS, presets
from mnorm.config.parser import parse
from mnorm.sweeps.definition import read_sweep
from tests.command import DOMAINS, FEW_SHOT
from tests.sweeps.test_sweep import HOME, NORMS, sweep

MINE = "tests.config.mine.MixNorm"
ONE_TARGET = ["--seed_everything", "0", "--data.target", "photo"]


def models(file, *flags):
    cells = read_sweep(file, {}, [*ONE_TARGET, *flags]).cells
    return {cell.name.replace(",seed_everything=0,target=photo", ""): parse(cell.request(())).config for cell in cells}


@pytest.mark.parametrize("flag", ["--norm", "--model.norm"])
def test_a_flag_brings_a_users_norm_into_a_shipped_sweep(flag):
    found = models("pacs_norms.yaml", flag, f"[metanorm_gated_no_kl,{MINE}]")
    assert [config.norm for config in found.values()] == ["metanorm_gated", MINE]
    assert found["norm=metanorm_gated_no_kl"].model["kl_weight"] == 0


def test_a_list_is_a_new_axis_unless_the_setting_is_a_list():
    found = models(
        "pacs_norms.yaml", "--norm", "cbn", "--model.lr", "[1e-4,1e-3]", "--data.sources", "[cartoon,sketch]"
    )
    assert [config.model["lr"] for config in found.values()] == [1e-4, 1e-3]
    assert all(config.data["sources"] == ["cartoon", "sketch"] for config in found.values())


def test_a_file_extends_a_shipped_sweep(mnorm):
    grid = f"grid:\n  norm: {{mine: {{model.norm: {MINE}}}}}\n  model.lr: [1e-4, 1e-3]"
    Path("mine.yaml").write_text(f"extends: pacs_norms.yaml\ntrainer: {{max_steps: 7}}\n{grid}")
    assert len(read_sweep("mine.yaml", {}, []).cells) == 2 * (len(read_sweep("pacs_norms.yaml", {}, []).cells) + 3 * 4)
    Path("fewer.yaml").write_text("extends: mine.yaml\ngrid: {norm: [frozen, mine], model.lr: [0.5]}")
    found = [(c.dataset, c.norm, c.model["lr"], c.max_steps) for c in models("fewer.yaml").values()]
    assert found == [("pacs", "frozen", 0.5, 7), ("pacs", MINE, 0.5, 7)]
    Path("mine.yaml").write_text("extends: fewer.yaml\ngrid: {model.lr: [1]}")
    assert "leads back" in mnorm.refused("sweep fewer.yaml")


def test_an_axis_overrides_the_settings_of_a_norm(mnorm):
    sweep(
        "config: pacs_metanorm.yaml\nby_norm: {metanorm_gated: {kl_weight: 0.5}}\n"
        "grid: {kl: {with: {}, without: {model.kl_weight: 0}}}"
    )
    assert [config.model["kl_weight"] for config in models("grid.yaml").values()] == [0.5, 0]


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
        (NORMS, "--jobs 0", "--jobs"),
        (NORMS, "--select leave_one_out", "domain generalization"),
        (NORMS + "search: {space: {model.lr: [1]}}", "", "search.trials"),
        (NORMS + "search: {trials: 2}", "", "search.space"),
        (NORMS + "search: {trials: 2, space: {model.lr: {log: [0, 1]}}}", "", "model.lr"),
        (NORMS + "search: {trials: 2, space: {model.lr: {gauss: [0, 1]}}}", "", "model.lr"),
        (NORMS + "search: {trials: 2, space: {seed_everything: [0, 1]}}", "", "seed_everything"),
        (NORMS + "search: {trials: 2, by_norm: {metabm: {model.lr: [1]}}}", "", "metabm"),
        (NORMS + "search: {trials: 99999, space: {model.lr: [1]}}", "", "100,000"),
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
    assert "100,000" in mnorm.refused(sweep(text), "--config generated_fewshot.yaml --index 0")


def test_one_cell_of_a_large_grid_needs_no_other_to_be_parsed_or_compared(mnorm, monkeypatch):
    parsed, compared = [], []

    class Counted(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            compared.append(self)
            return int(self) == other

    grid = {key: [*map(Counted, range(1, 31))] for key in ("seed_everything", "data.eval_seed")}
    monkeypatch.setattr("mnorm.sweeps.folder.parse", lambda request: parsed.append(request) or parse(request))
    library.sweep("generated_fewshot.yaml", grid=grid, index=899, dry_run=True)
    assert len(parsed) == 1
    assert len(compared) < 10 * 900  # each with each would be 400,000


@pytest.mark.parametrize("name", presets(SWEEPS))
def test_a_shipped_sweeps_last_cell_parses(mnorm, name):
    assert "1 new" in mnorm("sweep", name, f"--dry_run --index {len(read_sweep(name, {}, []).cells) - 1}")


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, path in presets(SWEEPS).items()
        if "TaskNorm paper" not in path.read_text() and "paper" in path.read_text()
    ],
)
def test_each_experiment_of_the_paper_runs_the_papers_form(name):
    assert any(cell.settings.get("model.norm") == "metanorm_direct" for cell in read_sweep(name, {}, []).cells)


@pytest.mark.slow
@pytest.mark.parametrize("name", presets(SWEEPS))
def test_every_cell_of_a_shipped_sweep_parses(mnorm, name):
    assert "refused" not in mnorm("sweep", name, "--dry_run --seed_everything 0")
