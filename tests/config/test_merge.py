"""A config is one merge: a key means what its flag means, and no setting changes another or reaches another norm."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import mnorm as library
from mnorm.config.files import PRESETS
from mnorm.config.settings import flatten
from tests.command import results

pytestmark = pytest.mark.usefixtures("mnorm")
GATED = {"layers": 10, "hidden": 32, "kl_target": "computed"}
SMALL = "--data.image_size 16 --model.filters 2 --data.classes 3 --data.images_per_class 5 --data.batch_size 6"


def load(config, flags=""):
    return library.load_config(config, flags=flags.split())


def nested(key, value):
    name, _, rest = key.partition(".")
    return {name: nested(rest, value) if rest else value}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.norm_options.hidden", 64),
        ("model.norm_options.layers", ["layer1.*", "bn1"]),
        ("model.norm_options", None),
        ("model.kl_weight", 0),
        ("model.hypernet_lr", None),
        ("model.lr", 1e-5),
        ("data.sources", ["photo"]),
        ("trainer.max_steps", 7),
    ],
)
def test_a_setting_changes_itself_alone_however_it_is_given(key, value):
    Path("nested.yaml").write_text(yaml.safe_dump({"extends": "pacs_metanorm.yaml"} | nested(key, value)))
    Path("dotted.yaml").write_text(yaml.safe_dump({key: value}))
    section, _, rest = key.partition(".")
    configs = [
        library.load_config("nested.yaml"),
        library.load_config(["pacs_metanorm.yaml", "dotted.yaml"]),
        library.load_config("pacs_metanorm.yaml", **nested(key, value)),
        library.load_config("pacs_metanorm.yaml", flags=[f"--{key}", json.dumps(value)]),
        library.load_config("pacs_metanorm.yaml", flags=[f"--{section}={json.dumps(nested(rest, value))}"]),
    ]
    before = {name: old for name, old in load("pacs_metanorm.yaml").flat().items() if not name.startswith(key)}
    assert [config.flat() for config in configs] == [before | {key: value}] * 5


@pytest.mark.parametrize("preset", ["folder_fewshot.yaml", "folder_domains.yaml"])
def test_no_setting_changes_the_norm(preset):
    flags = "--model.kl_weight 0 --model.hypernet_lr null --model.norm_options null"
    assert load(preset, flags).norm == load(preset).norm


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        ("metanorm_gated", (GATED, 0.1, 2e-4)),
        ("metanorm_direct", (None, 1e-3, None)),
        ("metanorm", (None, 1e-3, None)),
        ("instcal", (None, 1e-3, 1e-3)),
        ("frozen", (None, 1e-3, None)),
    ],
)
def test_a_presets_settings_for_one_norm_reach_no_other(norm, expected):
    for preset in ("pacs_metanorm.yaml", "folder_domains.yaml"):
        model = load(preset, f"--model.norm {norm}").model
        assert (model["norm_options"], model["kl_weight"], model["hypernet_lr"]) == expected


def test_a_users_settings_for_one_norm(mnorm):
    model = "model: {norm: metanorm, norm_options: {hidden: 8}, lr: 2}"
    Path("mine.yaml").write_text(f"extends: pacs_metanorm.yaml\nby_norm: {{gn: {{lr: 3}}}}\n{model}")
    found = [load("mine.yaml", flags).model for flags in ("", "--model.norm gn", "--model.norm metanorm_direct")]
    assert [(model["norm_options"], model["lr"]) for model in found] == [({"hidden": 8}, 2), (None, 3), (None, 2)]
    assert load("mine.yaml", "--model.norm gn --model.lr 4").model["lr"] == 4
    for typo in ("by_norm.gnn.lr", "by_norm.gn.rl", "by_norm.gn.norm"):
        assert typo in mnorm.refused(f"fit --config mine.yaml --{typo} 1")


def test_a_printed_config_gives_itself(mnorm):
    Path("printed.yaml").write_text(printed := mnorm("fit --config pacs_metanorm.yaml --print_config"))
    assert mnorm("fit --config printed.yaml --print_config") == printed
    assert flatten(yaml.safe_load(printed)) == {"format_version": 3} | load("pacs_metanorm.yaml").flat()


@pytest.mark.parametrize("name", ["no", "Off", "2019", "010", "1.50", "2020-01-02", "Köln", "猫", "maçã"])
def test_a_name_stays_text(name):
    Path("mine.yaml").write_text(
        f"extends: folder_domains.yaml\ndata:\n  target: {name}\n  sources: [{name}, b]", "utf-8"
    )
    for config in (load("mine.yaml"), load("folder_domains.yaml", f"--data.target {name} --data.sources [{name},b]")):
        assert (config.data["target"], config.data["sources"]) == (name, [name, "b"])


def test_a_started_run_obeys_its_stored_config_when_its_preset_changes(mnorm, monkeypatch):
    presets = shutil.copytree(PRESETS, Path("presets").absolute())
    for module in ("files", "request"):
        monkeypatch.setattr(f"mnorm.config.{module}.PRESETS", presets)
    command = f"fit --config generated_domains.yaml {SMALL} --trainer.max_steps"
    mnorm(command, "1 --run_dir run --model.weight_decay 0.1")
    assert "model.weight_decay" in mnorm.refused(command, "2 --run_dir run")  # another experiment
    command = f"{command} 2 --model.weight_decay 0.1"

    preset = presets / "generated_domains.yaml"
    preset.write_text(preset.read_text().replace("lr: 3.0e-3", "lr: 0.5"))
    assert library.load_config("generated_domains.yaml").model["lr"] == 0.5
    mnorm(command, "--run_dir run")
    assert (results("run")["steps_trained"], results("run")["config"]["model"]["lr"]) == (2, 3e-3)
    assert "model.lr" in mnorm.refused(command, "--run_dir run --model.lr 0.5")
    assert "dataset" in mnorm.refused("fit --config pacs_metanorm.yaml --run_dir run")
