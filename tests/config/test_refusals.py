"""Bad input gets one message that names the cause, before anything is written."""

from pathlib import Path

import pytest
import yaml

from tests.command import DOMAINS, FEW_SHOT, words

REFUSALS = [
    ("--config omniglot_protonet.yaml", "mnorm data omniglot --data.root"),
    ("--config pacs.yaml", "neither a file nor a preset"),
    ("--model.norm cbn", "Start from a preset"),
    (f"{FEW_SHOT} --model.norm metanrom", "Choose one of: none, cbn"),
    (f"{FEW_SHOT} --model.norm dson", "Use it for domain generalization"),
    (f"{FEW_SHOT} --model.norm ibn_a", "Use a ResNet"),
    ("--config pacs_metanorm.yaml --model.norm metabn", "from a support set"),  # before the data is looked for
    (f"{FEW_SHOT} --algorithm domain_generalization", "is for domains data"),
    (f"{FEW_SHOT} --algorithm maml --data.train_ways 4", "fixed number of ways"),
    (f"{FEW_SHOT} --model.norm cbn --model.norm_options.hidden 3", "has no option 'hidden'"),
    (f"{FEW_SHOT} --model.norm_options.hidden 0", "hidden must be a whole number"),
    (f"{DOMAINS} --data.target skech", "chalk, ink, neon, paint"),
    (f"{DOMAINS} --data.sources [paint,ink]", "other than the target"),
    (f"{DOMAINS} --data.batch_size 4", "two images from each"),
    (f"{DOMAINS} --trainer.accumulate_grad_batches 4", "Set it to 24 or more"),
    (f"{FEW_SHOT} --data.shots", "--data.shots has no value"),
    (f"{FEW_SHOT} --lr 1", "Did you mean --model.lr"),
    (f"{FEW_SHOT} stray", "stray is not a flag"),
    (f"{DOMAINS} --model.norm dsbn --model.norm_options.domains 9", "Leave out the norm option domains"),
    (f"{DOMAINS} --model.backbone inception_v3", "cannot take images of 16 px"),
    (f"{FEW_SHOT} --trainer.min_steps 10", "trainer.min_steps"),
    (f"{FEW_SHOT} --data.ways 5", "--data.ways"),
    (f"{FEW_SHOT} --data.shots 15", "has 16 images and needs 17"),
    (f"{FEW_SHOT} --data.shots 0", "data.shots must be at least 1"),
    (f"{FEW_SHOT} --data.shots five", "data.shots"),
    (f"{FEW_SHOT} --data.shot 1", "--data.shot"),
    (f"{FEW_SHOT} --data.image_size 8", "--data.image_size to 16"),
    (f"{FEW_SHOT} --model.lr -0.1", "model.lr"),
    (f"{FEW_SHOT} --model.kl_weight .nan", "model.kl_weight"),
    (f"{FEW_SHOT} --model.pretrained missing.pth", "could not be loaded"),
    (f"{FEW_SHOT} --model.pretrained timm/resnet18.no_such_tag", "could not be loaded"),
    (f"{FEW_SHOT} --model.backbone hf-hub:some/where", "is unknown"),
    (f"{FEW_SHOT} --seed_everything -1", "seed_everything"),
    (f"{FEW_SHOT} --trainer.max_steps 0", "trainer.max_steps"),
    (f"{FEW_SHOT} --trainer.max_epochs 3", "no epochs"),
    (f"{FEW_SHOT} --trainer.val_check_interval 0.5", "trainer.val_check_interval"),
    (f"{FEW_SHOT} --trainer.sync_batchnorm true", "different tasks"),
    (f"{FEW_SHOT} --trainer.precision 12", "trainer.precision"),
    (f"{FEW_SHOT} --trainer.accelerator abacus", "abacus"),
    (f"{FEW_SHOT} --data.cache_dir /dev/null/cache", "--data.cache_dir to"),
    (f"{FEW_SHOT} --ckpt_path nowhere.ckpt", "no checkpoint at nowhere.ckpt"),
]


@pytest.mark.parametrize(("flags", "message"), REFUSALS, ids=[" ".join(words([f])[-2:]) for f, _ in REFUSALS])
def test_fit(mnorm, flags, message):
    assert message in mnorm.refused("fit", flags)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("in_worker", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_batch_that_the_devices_cannot_share(mnorm, monkeypatch, in_worker):
    monkeypatch.setattr("mnorm.runs.process._is_claimed", not in_worker)
    status, _, err = mnorm.run("fit", FEW_SHOT, "--trainer.accelerator cpu --trainer.devices 2")
    assert (status, "--data.batch_size to a multiple of 2" in err) == (2, True)
    assert list(Path().iterdir()) == []


CONFIG = "algorithm: protonet\ndataset: generated_fewshot\nmodel:\n  lr: 1e-3\ntrainer:\n  max_steps: 2\n"


@pytest.mark.parametrize(
    "encoded",
    [
        *(f"# Größe, café\n{CONFIG}".replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16")),
        (CONFIG + "data:\n").encode(),
    ],
    ids=["bom", "utf-16", "empty section"],
)
def test_configs_as_people_save_them(mnorm, encoded):
    Path("saved.yaml").write_bytes(encoded)
    Path("clean.yaml").write_text(CONFIG.replace("1e-3", "0.001"))
    assert mnorm("fit --config saved.yaml --print_config") == mnorm("fit --config clean.yaml --print_config")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG.replace("lr:", "rl:"), "rl"),
        (CONFIG.replace("1e-3", ".nan"), "model.lr"),
        (CONFIG + "model:\n  norm: cbn\n", "line 7: model is set twice"),
        (CONFIG.replace("  lr", "`lr"), "line 4"),
        (CONFIG + "format_version: 99\n", "Upgrade"),
        (CONFIG.replace("  ", "\t"), "line 4"),
        (CONFIG.replace("protonet", "os.system"), "Choose one of: protonet"),
        (CONFIG + "data:\n  - shots: 2\n", "data must hold"),
        (f"# café\n{CONFIG}", "UTF-8"),
        ("", "holds no settings"),
    ],
)
def test_bad_configs(mnorm, text, message):
    Path("bad.yaml").write_text(text, encoding="cp1252")
    assert message in mnorm.refused("fit --config bad.yaml")


ALIASES = "[&n0 [x], " + ", ".join(f"&n{n} [{', '.join([f'*n{n - 1}'] * 10)}]" for n in range(1, 10)) + "]"
TOO_MUCH = {
    "aliases": (ALIASES, "250,000 characters"),
    "deep": ("[" * 2000 + "]" * 2000, "32 levels"),
    "deep by aliases": ("[&n0 [x], " + ", ".join(f"&n{n + 1} [*n{n}]" for n in range(50)) + "]", "32 levels"),
    "inside itself": ("&a [*a]", "inside what it stands for"),
}


@pytest.mark.parametrize(("value", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_yaml_beyond_the_limits_is_refused_wherever_it_is_read(mnorm, value, message):
    Path("plain.yaml").write_text(f"{CONFIG}data:\n  classes: {value}")
    Path("quoted.yaml").write_text(f"{CONFIG}data:\n  classes: '{value}'")  # jsonargparse reads text as YAML again
    Path("base.yaml").write_text("extends: plain.yaml")
    for command in (
        "fit --config plain.yaml",
        "fit --config quoted.yaml",
        "fit --config base.yaml",
        "sweep plain.yaml",
    ):
        assert message in mnorm.refused(command)
    for command in (f"fit {FEW_SHOT} --data.classes", "sweep pacs_norms.yaml --seed_everything"):
        assert message in mnorm.refused(command, Path(value))


def test_ordinary_aliases_are_read(mnorm):
    Path("alias.yaml").write_text(f"{CONFIG}data: {{ways: &few 3, shots: *few}}")
    assert yaml.safe_load(mnorm("fit --config alias.yaml --print_config"))["data"]["shots"] == 3
