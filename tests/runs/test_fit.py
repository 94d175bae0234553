"""What a run prints and leaves."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy import stats
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from data_modules import GeneratedDomains
from mnorm.algorithms import DomainGeneralization
from mnorm.norms import NORMS
from mnorm.runs.folder import RunFolder
from tests.command import DOMAINS, FEW_SHOT, FEW_SHOT_DOMAINS, checkpoint, curve, events, results
from tests.data_modules import trees

FOR_TASKS = [name for name, norm in NORMS.items() if not norm.needs_domains and not name.startswith("ibn")]


def scores(run):
    rows = list(csv.DictReader(Path(run, "scores.csv").read_text().splitlines()))
    return [int(row["correct"]) / int(row["total"]) for row in rows]


def test_a_few_shot_run(mnorm):
    out = mnorm("fit", FEW_SHOT, "--trainer.max_steps 5 --trainer.log_every_n_steps 2 --model.kl_weight 0.5")
    (run,) = Path("lightning_logs").glob("*/version_0")
    result, shares = results(run), scores(run)
    low, high = stats.t.interval(0.95, 6, np.mean(shares), stats.sem(shares))
    assert (result["accuracy"], result["ci95"], result["n"]) == pytest.approx((np.mean(shares), (high - low) / 2, 7))
    assert f"{result['accuracy']:.2%} ± {result['ci95']:.2%} (95% confidence interval, n = 7 episodes)" in out
    assert f"tensorboard --logdir {run}" in out.splitlines()[-1]
    assert (result["transductive"], result["query_dependence"], result["format_version"]) == (False, 0, 3)
    assert result["versions"]["torch"] in torch.__version__
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["kl_weight"] == 0.5

    for tag in ("train/loss", "val/accuracy", "val/ci95", "val/accuracy_low", "lr/backbone", "lr/hypernetworks"):
        assert [step for step, _ in curve(run, tag)] == [2, 4, 5], tag
    loss, cross_entropy, kl = (curve(run, f"train/{name}")[-1][1] for name in ("loss", "cross_entropy", "kl"))
    assert kl == pytest.approx(sum(curve(run, f"kl/block{number}.norm")[-1][1] for number in (1, 2, 3, 4)))
    assert loss == pytest.approx(cross_entropy + 0.5 * kl)
    assert kl > 0
    assert curve(run, "test/accuracy")[0][1] == pytest.approx(result["accuracy"])
    assert events(run).Tags()["images"] == ["train/episode"]

    best_step, _ = max(reversed(curve(run, "val/accuracy")), key=lambda point: point[1])
    assert checkpoint(run, "best")["global_step"] == result["checkpoint"]["step"] == best_step
    assert checkpoint(run)["global_step"] == 5
    assert RunFolder.create_in(run.parent).path == run.with_name("version_1")


def test_a_domain_run(mnorm):
    out = mnorm("fit", DOMAINS, "--run_dir run --trainer.max_steps 1")
    result = results("run")
    wilson = stats.binomtest(int(sum(scores("run"))), 21).proportion_ci(method="wilson")
    assert result["interval"] == pytest.approx(list(wilson))
    assert all(fact in out for fact in ("21 images", "metanorm", "inductive", "paint"))
    assert events("run").Tags()["images"] == ["train/batch", "test/mistakes", "test/confusion"]

    model = DomainGeneralization.load_from_checkpoint("run/checkpoints/best.ckpt").eval()
    (batch,) = GeneratedDomains(target="paint", classes=3, images_per_class=7, image_size=16).test_dataloader()
    assert (model(batch.images).argmax(1) == batch.labels).double().mean() == pytest.approx(result["accuracy"])


@pytest.mark.slow
def test_the_target_domain_decides_nothing(mnorm, tmp_path):
    root = trees.pacs(tmp_path / "pacs")
    command = "fit --config pacs_metanorm.yaml --model.pretrained null --model.backbone conv4 --model.filters 4"
    command += " --data.image_size 16 --trainer.max_steps 4 --trainer.val_check_interval 1 --data.root pacs"
    mnorm(command, "--run_dir first")
    shutil.rmtree(root / "sketch")
    trees.tree(root, ["sketch"], ["dog", "giraffe"], 5, rename=lambda path: path.replace(".png", "b.png"))
    mnorm(command, "--run_dir second")
    assert results("first")["checkpoint"] == results("second")["checkpoint"]
    torch.testing.assert_close(checkpoint("first")["state_dict"], checkpoint("second")["state_dict"], rtol=0, atol=0)


def test_transduction_is_measured_and_printed(mnorm):
    assert "tbn, transductive" in mnorm("fit", FEW_SHOT, "--model.norm tbn --run_dir run")
    assert results("run")["transductive"]
    test = "test --ckpt_path run/checkpoints/best.ckpt --model.query_mode"
    assert "tbn, inductive" in mnorm(test, "example")
    assert "tbn, transductive" in mnorm(test, "class")
    assert "tbn, transductive" in mnorm("fit", DOMAINS, "--model.norm tbn")


@pytest.mark.parametrize("algorithm", ["protonet", "maml"])
@pytest.mark.parametrize(
    "norm",
    [
        "metanorm --model.norm_options.scope example",
        *FOR_TASKS,
    ],
)
@pytest.mark.slow
def test_few_shot_across_domains(mnorm, algorithm, norm):
    steps = "--trainer.max_steps 2 --model.inner_lr 0.01 --model.test_inner_steps 1" if algorithm == "maml" else ""
    out = mnorm("fit", FEW_SHOT_DOMAINS, f"--algorithm {algorithm} --model.norm {norm} --run_dir run", steps)
    assert "Sources: chalk, ink, neon. Target: paint" in out
    assert results("run")["transductive"] == (norm == "tbn")
    assert ("train/kl" in events("run").Tags()["scalars"]) == norm.startswith("metanorm")


@pytest.mark.slow
def test_tasknorm_logs_its_alpha(mnorm):
    mnorm("fit", FEW_SHOT, "--model.norm tasknorm_i --run_dir run --trainer.log_every_n_steps 1")
    alphas = [value for _, value in curve("run", "alpha/block1.norm")]
    assert alphas[0] == 0.5
    assert alphas[-1] != 0.5


@pytest.mark.slow
def test_metanorms_ablations(mnorm):
    options = "--model.norm_options.hidden 7 --model.norm_options.kl_target computed"
    mnorm("fit", FEW_SHOT, options, "--model.kl_weight 0 --run_dir run")
    assert checkpoint("run")["state_dict"]["network.block1.norm.form.f_mu.second.weight"].shape == (7, 7)
    assert results("run")["config"]["model"]["norm_options"] == {"hidden": 7, "kl_target": "computed"}
    assert "train/kl" not in events("run").Tags()["scalars"]


def test_loggers_get_the_curves_and_the_settings(mnorm):
    logger = '--trainer.logger {"class_path":"CSVLogger","init_args":{"save_dir":"csv"}}'
    mnorm(
        "fit", FEW_SHOT, logger, "--trainer.callbacks+=LearningRateMonitor --trainer.log_every_n_steps 1 --run_dir run"
    )
    assert "val/accuracy" in next(Path("csv").rglob("metrics.csv")).read_text()
    assert "lr-AdamW/backbone" in " ".join(events("run").Tags()["scalars"])
    assert yaml.safe_load(next(Path("csv").rglob("hparams.yaml")).read_text())["model.lr"] == 0.003
    session = events("run").PluginTagToContent("hparams")["_hparams_/session_start_info"]
    shown = parse_session_start_info_plugin_data(session).hparams
    assert (shown["model.lr"].number_value, shown["model.norm"].string_value) == (0.003, "metanorm")


def test_a_dry_run_saves_nothing(mnorm):
    assert "Nothing was saved" in mnorm("fit", FEW_SHOT, "--trainer.fast_dev_run true")
    assert not Path("lightning_logs").exists()
