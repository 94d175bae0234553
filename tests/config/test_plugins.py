"""A user's norm, backbone, data set and algorithm go through everything that a built-in one does."""

import functools
import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from torch.testing import assert_close

import mnorm as library
from mnorm.config.plugins import name_of
from tests.command import assert_same_run, checkpoint, curve, results
from tests.data_modules import trees
from tests.runs.faults import fault
from tests.runs.processes import run_process
from tests.runs.test_devices import assert_close_runs

SMALL = "--data.image_size 8 --trainer.max_steps 4 --trainer.val_check_interval 2 --trainer.log_every_n_steps 1"
EPISODES = "--data.ways 2 --data.shots 1 --data.queries 2 --data.val_episodes 2 --data.test_episodes 4"
MINE = (
    f"--config folder_fewshot.yaml {SMALL} {EPISODES} "
    "--algorithm mine.Tempered --dataset mine.Patterns --model.norm mine.MixNorm --model.backbone mine.Net"
)
BEST = "run/checkpoints/best.ckpt"
DOMAINS = {"data": {"target": "c", "image_size": 8, "batch_size": 4}, "trainer": {"max_steps": 2}}


@pytest.fixture(autouse=True)
def _mine_in_the_working_directory(mnorm, monkeypatch):
    shutil.copy(Path(__file__).with_name("mine.py"), "mine.py")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield
    forget_mine()


def forget_mine():
    """As in a new process."""
    sys.modules.pop("mine", None)


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    return importlib.import_module("mine")


def test_fit_resume_test_report_predict_and_export(mnorm):
    options = "--model.temperature 2 --model.norm_options.start 1 --data.dataset_options.noise 30"
    out = mnorm("fit", MINE, options, "--run_dir unbroken")
    assert "Model: mine.Tempered, mine.Net, mine.MixNorm" in out
    assert curve("unbroken", "train/kl")[0][1] == pytest.approx(2 * float(torch.tensor(1.0).sigmoid()) ** 2)

    assert mnorm.run("fit", MINE, options, "--run_dir run", fault("Signal", step=1)).status == 143
    forget_mine()
    assert "resumed at step 2" in mnorm("fit --run_dir run --trust mine")
    assert_same_run("run", "unbroken")

    assert mnorm(f"test --ckpt_path {BEST} --trust mine").splitlines()[-1] == out.splitlines()[-2]
    mnorm(f"test --ckpt_path {BEST} --trust mine --model.temperature 50 --run_dir hot")
    assert results("hot")["accuracy"] == results("run")["accuracy"]
    assert results("hot")["cross_entropy"] != results("run")["cross_entropy"]

    trees.tree(Path("support"), classes=["cat", "dog"], images=1)
    model = f"--ckpt_path {BEST} --support support --trust mine"
    mnorm(f"predict {model} --output out.csv support")
    assert [line.split(",")[1] for line in Path("out.csv").read_text().splitlines()] == ["label", "cat", "dog"]
    mnorm(f"export {model} --output model.pt2")
    assert torch.export.load("model.pt2").module()(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)).shape == (1, 2)

    forget_mine()
    assert f"{100 * results('run')['accuracy']:.2f}" in mnorm("report run")
    assert "mine" not in sys.modules


def test_nothing_stored_imports_without_trust(mnorm):
    mnorm("fit", MINE, "--run_dir run")
    shutil.copytree("run", "unsaved", ignore=shutil.ignore_patterns("checkpoints", "results.json", "scores.csv"))
    trees.tree(Path("support"), classes=2, images=1)
    Path("grid.yaml").write_text("config: run/config.yaml\ngrid: {seed_everything: [1]}")
    forget_mine()
    for command in (
        f"test --ckpt_path {BEST}",
        f"validate --ckpt_path {BEST} --trust min --trust mine.sub",
        f"fit --ckpt_path {BEST}",
        "fit --run_dir run",
        "fit --run_dir run --print_config",
        "fit --run_dir unsaved",
        "fit --config run/config.yaml",
        "data --config run/config.yaml",
        "sweep grid.yaml",
        f"predict --ckpt_path {BEST} --support support --output out.csv support",
        f"export --ckpt_path {BEST} --support support --output model.pt2",
    ):
        assert "add --trust mine" in mnorm.refused(command), command
    assert "algorithm: mine.Tempered -> protonet" in mnorm.refused("fit --config generated_fewshot.yaml --run_dir run")
    assert "mine" not in sys.modules
    assert "This run is finished" in mnorm("fit", MINE, "--run_dir run")  # the command names the module itself
    assert "1 new" in mnorm("sweep grid.yaml --dry_run --trust mine")


def test_a_run_folder_without_a_checkpoint_imports_no_callback(mnorm):
    Path("run").mkdir()
    config = mnorm("fit --config generated_domains.yaml --print_config")
    Path("run/config.yaml").write_text(config + "  callbacks:\n  - class_path: mine.Net\n")
    sys.path.append(str(Path.cwd()))
    assert "callbacks" not in mnorm("fit --run_dir run --print_config")
    assert "mine" not in sys.modules


def test_a_sweep_compares_a_users_norm_with_a_baseline(mnorm, sweeps_in_process):
    norms = (
        "{mix: {model.norm: mine.MixNorm}, no_kl: {model.norm: mine.MixNorm, model.kl_weight: 0}, in: {model.norm: in}}"
    )
    Path("grid.yaml").write_text(f"grid: {{norm: {norms}}}\ntests: {{data.shots: [2]}}")
    mnorm("sweep grid.yaml --sweep_dir runs", MINE.replace("--model.norm mine.MixNorm", ""), "--trainer.max_steps 1")
    rows = library.report("runs", baseline="in").rows
    assert {row.norm for row in rows if row.difference is not None} == {"mine.MixNorm"}
    assert len(rows) == 3 * 2


def test_a_finished_sweep_does_not_pass_for_one_on_another_dataset(mine, sweeps_in_process):
    def sweep(dataset):
        grid = {"model.backbone": [mine.Net], "model.norm": [mine.MixNorm]}
        return library.sweep("folder_domains.yaml", grid=grid, dataset=dataset, **DOMAINS)

    (result,) = sweep(mine.Patterns())
    assert result.run_dir.name == "backbone=mine.Net,norm=mine.MixNorm"
    assert sweep(mine.Patterns()) == [result]
    with pytest.raises(library.ConfigError, match="not those that this run began with"):
        sweep(mine.Patterns(noise=1))


@pytest.mark.slow
def test_two_ranks(mnorm):
    command = f"fit {MINE} --trainer.accelerator cpu --trainer.precision 64 --data.batch_size 2 --data.num_workers 1"
    mnorm(command, "--run_dir one")
    run_process(
        command, "--run_dir two --trainer.devices 2", env={"PYTHONSAFEPATH": "1"}
    )  # as for the installed script
    assert_close_runs("two", "one")


def test_objects_in_python(mine):
    network, data = mine.Net(), mine.Patterns()
    before = {key: value.clone() for key, value in network.state_dict().items()}
    plugins = {
        "dataset": data,
        "model": {"backbone": network, "norm": functools.partial(mine.MixNorm, start=3), "lr": 0},
    }
    result = library.fit("folder_domains.yaml", run_dir="run", **plugins, **DOMAINS)
    assert (result.n, result.config.norm, result.config.model["norm_options"]) == (48, "mine.MixNorm", {"start": 3})
    assert_close(checkpoint("run")["state_dict"]["network.0.weight"], before["0.weight"])
    assert_close(network.state_dict(), before)

    assert library.evaluate(BEST, **plugins).cross_entropy == result.cross_entropy
    assert library.Classifier(BEST, backbone=mine.Net(), trust="mine").classes == [str(label) for label in range(12)]
    assert library.fit(run_dir="run", **plugins, trainer={"max_steps": 3}).extensions
    with pytest.raises(library.ConfigError, match="Pass it again"):
        library.evaluate(BEST, trust=["mine"])
    with pytest.raises(library.ConfigError, match="model.backbone: <mine.Net"):
        library.evaluate(BEST, dataset=data, model={"backbone": mine.Net(width=5)}, trust=["mine"])
    with pytest.raises(library.ConfigError, match="was trained with"):
        library.Classifier(BEST, backbone=mine.Net(width=5), trust="mine")
    with pytest.raises(library.ConfigError, match="not those that this run began with"):
        library.fit(run_dir="run", **plugins | {"dataset": mine.Patterns(noise=1)})


def test_a_dataset_gets_the_setting_of_the_algorithm_and_the_target(mine):
    def setting(preset, **data):
        model = {"backbone": mine.Net, "norm": "in"}
        data |= {"image_size": 8} | ({} if preset == "folder_domains.yaml" else {"ways": 2, "queries": 1})
        return library.fit(preset, dataset=mine.Patterns, model=model, data=data, trainer={"fast_dev_run": True})

    assert setting("folder_fewshot.yaml").protocol.setting == "few_shot"
    assert setting("folder_fewshot.yaml", target="a").protocol.setting == "few_shot_domains"
    assert setting("folder_domains.yaml", target="a").protocol.sources == ["b", "c"]


def test_a_dataset_class_that_takes_a_root(mnorm):
    trees.tree(Path("photos"), classes=8, images=3)
    command = f"--config folder_fewshot.yaml {SMALL} {EPISODES} --model.backbone mine.Net --model.norm in"
    mnorm("fit", command, "--dataset torchvision.datasets.ImageFolder --data.root photos --run_dir run")
    assert set(checkpoint("run")["hyper_parameters"]["spec"]["classes"]) < set(
        torchvision.datasets.ImageFolder("photos").classes
    )
    Path("photos").rename("moved")
    out = mnorm(f"test --ckpt_path {BEST} --data.root moved --trust torchvision,mine")
    assert f"{results('run')['accuracy']:.2%}" in out


def test_a_presets_weights_and_options_do_not_reach_a_users_classes():
    def model(*flags):
        return library.load_config("folder_fewshot.yaml", flags=["--model.backbone=mine.Net", *flags]).model

    assert model()["pretrained"] is None
    assert model("--model.pretrained=timm/resnet18.a1_in1k")["pretrained"] == "timm/resnet18.a1_in1k"
    assert model("--model.norm=mine.MixNorm")["norm_options"] is None

    Path("user.yaml").write_text("extends: folder_fewshot.yaml\nmodel: {pretrained: mine.pth}")
    assert library.load_config("user.yaml", flags=["--model.backbone", "mine.Net"]).model["pretrained"] == "mine.pth"
    Path("user.yaml").write_text("extends: folder_fewshot.yaml\ndata: {shotz: 5}")
    with pytest.raises(library.ConfigError, match="shotz"):
        library.load_config("user.yaml", dataset="mine.Patterns")


def test_a_presets_root_does_not_replace_a_datasets_own(mine):
    trees.tree(Path("photos"), classes=8, images=2)
    trees.tree(Path("data"), classes=12, images=2)
    keywords = {"model": {"backbone": mine.Net, "norm": "in"}, "data": {"ways": 2, "queries": 1, "image_size": 8}}
    photos = functools.partial(torchvision.datasets.ImageFolder, root="photos")
    result = library.fit("folder_fewshot.yaml", dataset=photos, trainer={"fast_dev_run": True}, **keywords)
    assert sum(result.protocol.classes.values()) == 8


def test_an_algorithms_own_defaults_hold(mine):
    class Wide(mine.Tempered):
        def __init__(self, spec, norm=mine.MixNorm, backbone="conv5", **kwargs):
            super().__init__(spec, norm=norm, backbone=backbone, **kwargs)

    model = library.load_config(algorithm=Wide, dataset="generated_fewshot").model
    assert (model["norm"], model["backbone"]) == ("mine.MixNorm", "conv5")


def test_objects_that_differ_get_different_names(mine):
    def network(stride=1, dropout=0.1):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, stride), torch.nn.BatchNorm2d(4), torch.nn.Dropout(dropout))

    def norm(start):
        class Started(mine.MixNorm):
            def __init__(self, batch_norm):
                super().__init__(batch_norm, start)

        return Started

    networks = [network(), network().eval(), network(stride=2), network(dropout=0.5)]
    assert [name_of("model.backbone", n) == name_of("model.backbone", network()) for n in networks] == [1, 1, 0, 0]
    assert name_of("model.norm", norm(1)) == name_of("model.norm", norm(1)) != name_of("model.norm", norm(2))


class Noise:
    def __init__(self, amount):
        self.amount, self.names = amount, {"a", "b", "c"}

    def __call__(self, image):
        return image + self.amount


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function


def test_networks_that_differ_in_any_argument_of_a_layer_get_different_names():
    def names():
        nn = torch.nn
        layers = [nn.Softplus(), nn.Softplus(beta=5), nn.Hardtanh(), nn.Hardtanh(-2, 2), nn.GroupNorm(1, 4)]
        layers += [nn.GroupNorm(2, 4), nn.LocalResponseNorm(2), nn.LocalResponseNorm(3), nn.GELU(), nn.GELU("tanh")]
        layers += map(Applying, (torch.relu, torch.tanh, lambda x: x + 1, lambda x: x + 2))
        return [name_of("model.backbone", nn.Sequential(nn.Linear(2, 4), layer)) for layer in layers]

    assert len(set(names())) == 14
    assert names() == names()  # with other random weights


def test_transforms_that_differ_in_state_or_code_get_different_names():
    def transforms():
        large = torch.zeros(10_000)
        return [
            *(Noise(amount) for amount in (1, 900, large, large.index_fill(0, torch.tensor(5_000), 1))),
            *(Noise(amount).__call__ for amount in (1, 2)),
            *(torchvision.transforms.Compose([Noise(amount)]) for amount in (1, 2)),
            *(torchvision.transforms.Lambda(Noise(amount)) for amount in (1, 2)),
            *(functools.partial(torch.add, other=amount) for amount in (1, 2)),
            *((lambda image, amount=amount: image + amount) for amount in (1, 2)),
            *(lambda image: image, lambda image: 255 - image, lambda image: 254 - image),
        ]

    names = [name_of("data.transform", transform) for transform in transforms()]
    assert len(set(names)) == len(names)
    assert names == [name_of("data.transform", transform) for transform in transforms()]


def test_a_norms_options_are_stored_as_they_are_or_refused(mine):
    def options(start):
        norm = functools.partial(mine.MixNorm, start=start)
        return library.load_config("generated_fewshot.yaml", model={"norm": norm}).model["norm_options"]

    assert [options(value)["start"] for value in ("off", "010", None, [2, 3])] == ["off", "010", None, [2, 3]]
    assert options("64")["start"] == 64
    with pytest.raises(library.ConfigError, match="model.norm_options.start"):
        options(torch.tanh)


def test_partials_of_a_norm_are_an_axis(mine, sweeps_in_process):
    grid = {"model.norm": [functools.partial(mine.MixNorm, start=start) for start in (1, 2)]}
    done = library.sweep(
        "folder_domains.yaml", grid=grid, dataset=mine.Patterns, model={"backbone": mine.Net}, **DOMAINS
    )
    assert [result.config.model["norm_options"] for result in done] == [{"start": 1}, {"start": 2}]


def test_a_notebooks_class_can_move_to_a_file(mnorm):
    mnorm("fit", MINE, "--trainer.max_steps 1 --run_dir run")
    saved = checkpoint("run", "best")
    saved["mnorm_run"]["config"]["model"]["norm"] = "__main__.MixNorm"
    torch.save(saved, "notebook.ckpt")
    assert f"{results('run')['accuracy']:.2%}" in mnorm("test --ckpt_path notebook.ckpt --trust mine")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("MixNorm", "Renamed"))
    forget_mine()
    assert "copy it into a file" in mnorm.refused("test --ckpt_path notebook.ckpt --trust mine,__main__")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.norm yours.MixNorm", "yours could not be imported"),
        ("--model.norm broken.MixNorm", "ZeroDivisionError"),
        ("--model.norm mine.MaxNorm", "defines no MaxNorm"),
        ("--model.backbone resnet18.a1_in1k", "--model.pretrained timm/resnet18.a1_in1k"),
        ("--model.norm mine.py", "write mine.ClassName"),
        ("--model.norm mine.py:MixNorm", "write mine.ClassName"),
        ("--model.norm mine.Net", "a subclass of mnorm.norms.Norm"),
        ("--algorithm mine.MixNorm", "a subclass of mnorm.algorithms.Algorithm"),
        ("--model.norm_options.begin 1", "Its options are: start"),
        ("--data.dataset_options.nois 1", "mine.Patterns cannot be called"),
        ("--data.root photos", "--data.root"),
    ],
)
def test_refusals(mnorm, flags, message):
    Path("broken.py").write_text("1 / 0")
    assert message in mnorm.refused("fit", MINE, flags)
    assert not Path("lightning_logs").exists()
