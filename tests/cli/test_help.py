"""`mnorm list` and each command's help."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from data_modules import DATASETS
from mnorm.algorithms import ALGORITHMS
from mnorm.cli import listing, options
from mnorm.config.files import SWEEPS, presets
from mnorm.norms import NORMS
from tests.command import FEW_SHOT, words


@pytest.mark.parametrize("command", ["--help", "list all", "fit --config pacs_metanorm_short.yaml -h", "predict -h"])
def test_it_answers_without_importing_torch(command):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "mnorm", *command.split()], capture_output=True)
    assert (done.returncode, b"mnorm" in done.stdout) == (0, True)
    assert b"torch" not in done.stderr
    assert b"numpy" not in done.stderr


def test_the_list_fits_one_screen_and_the_rest_comes_on_request(mnorm):
    text = mnorm("list")
    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) <= 80
    first = [line.split()[0] for line in text.partition("\n\n")[0].splitlines()[1:]]
    assert first[0] == "generated_fewshot.yaml"
    assert set(first) < set(presets())
    assert "omniglot" not in mnorm("list norms")
    text = mnorm("list all")
    assert all(f"\n  {name} " in text for name in [*presets(), *presets(SWEEPS)])
    assert not [line for line in text.splitlines() if line.startswith("  ") and line[-1] not in ".]"]  # none is cut off

    catalog = yaml.safe_load(Path(listing.__file__).with_name("catalog.yaml").read_text())
    assert [set(catalog[key]) for key in ("norms", "algorithms", "datasets")] == [
        {*NORMS, "native"},
        {*ALGORITHMS},
        {*DATASETS},
    ]
    for name, norm in NORMS.items():
        traits = [f"[{trait}]" in catalog["norms"][name] for trait in ("transductive", "few-shot only", "domains only")]
        assert traits == [norm.transductive, norm.needs_support, norm.needs_domains], name


def test_fits_help_is_one_screen_and_the_rest_comes_on_request(mnorm):
    short = mnorm("fit --config omniglot_maml --help")
    assert len(short.splitlines()) <= 35
    assert "--ckpt_path" in short
    assert "--model.inner_lr" in short
    whole = mnorm("fit --config omniglot_maml --help_all")
    assert all(flag in whole for flag in ("--model.weight_decay", "--data.eval_seed", "--trainer.max_time"))
    assert "--trainer.max_epochs" not in whole  # which fit refuses
    assert "--model.cosine_scale" in mnorm("fit --help_all")


def test_every_setting_in_the_short_help_exists(mnorm):
    whole = mnorm("fit --config folder_fewshot_domains.yaml --help_all")
    flags = [
        word for word in (options.FIT_SETTINGS + options.TEST_SETTINGS).split() if word[:2] == "--" and "." in word
    ]
    assert [flag for flag in flags if f"{flag} " not in whole] == []


def test_print_config_shows_a_checkpoints_settings_with_the_changes(mnorm):
    mnorm.trained(FEW_SHOT)
    Path("five.yaml").write_text("data: {shots: 5}")
    shown = yaml.safe_load(mnorm("test --ckpt_path run/checkpoints/best.ckpt --config five.yaml --print_config"))
    assert (shown["data"]["shots"], shown["model"]["filters"]) == (5, 4)


@pytest.mark.parametrize(
    ("command", "encoding"),
    [
        ("list", "cp1252"),
        ("fit --help", "ascii"),
        pytest.param("fit --config omniglot_maml --help_all", "cp1252", marks=pytest.mark.slow),
        pytest.param(f"fit {FEW_SHOT}", "ascii", marks=pytest.mark.slow),
    ],
)
def test_a_pipe_that_has_no_greek_letters(tmp_path, command, encoding):
    options = {"env": os.environ | {"PYTHONIOENCODING": encoding}, "cwd": tmp_path}
    assert b"metanorm" in subprocess.check_output([sys.executable, "-m", "mnorm", *words([command])], **options)


@pytest.mark.parametrize(
    "command", ["list", "fit --help", pytest.param("sweep pacs_norms.yaml --dry_run --index 0", marks=pytest.mark.slow)]
)
def test_a_reader_that_has_gone_is_no_error(command):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "mnorm", *command.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""
    assert done.returncode in (0, 141)  # argparse ignores a failure to write, and 141 is the shell's SIGPIPE
