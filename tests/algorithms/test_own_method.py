"""A user's domain generalization method, with the example of CORAL."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from data_modules import GeneratedDomains, ImageBatch
from tests.command import DOMAINS, checkpoint, curve, results, words
from tests.reports.runs import csv_lines
from tests.runs.processes import REPOSITORY, run_process
from tests.runs.test_devices import EXACT, assert_close_runs
from tests.test_docs import PAGES, blocks


@pytest.fixture
def coral(mnorm, monkeypatch):
    shutil.copy(REPOSITORY / "examples" / "coral.py", ".")
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("coral").CORAL
    del sys.modules["coral"]


def test_the_loss_gains_the_distance_between_the_domains_moments(coral):
    data = GeneratedDomains(target="ink", classes=3, images_per_class=7, image_size=16, batch_size=12)
    model = coral(data.spec, coral_weight=3, norm="cbn", backbone="conv4", filters=4).double()
    numbers = torch.arange(12)
    batch = ImageBatch(torch.rand(12, 3, 16, 16).double(), numbers // 4, numbers % 3, numbers)
    with model.recording_features() as recorded:
        loss = model.training_step(batch, 0)
    parts = [recorded[0].detach().numpy()[domain::3] for domain in range(3)]
    distances = [
        np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a, rowvar=False) - np.cov(b, rowvar=False)) ** 2)
        for a, b in ((parts[0], parts[1]), (parts[0], parts[2]), (parts[1], parts[2]))
    ]
    assert min(distances) > 1e-3
    assert (loss - model.loss_terms["train/cross_entropy"]).item() == pytest.approx(3 * np.mean(distances), rel=1e-9)


def test_it_changes_the_training_unless_its_weight_is_zero(mnorm, coral):
    mnorm.trained(DOMAINS, "plain")
    mnorm("fit", DOMAINS, "--algorithm coral.CORAL --model.coral_weight 0 --run_dir zero")
    mnorm("fit", DOMAINS, "--algorithm coral.CORAL --run_dir coral")
    plain, zero, own = (checkpoint(run)["state_dict"] for run in ("plain", "zero", "coral"))
    torch.testing.assert_close(zero, plain, rtol=0, atol=0)
    assert not torch.equal(own["head.weight"], plain["head.weight"])
    assert curve("coral", "train/penalty")[-1][1] > 0
    lines = csv_lines(mnorm, "--baseline metanorm")
    assert len({line["table"] for line in lines}) == 1
    assert [line["name"].partition("coral_weight=")[2] for line in lines] == ["", "0", "1"]
    assert float(lines[1]["difference"]) == 0


@pytest.mark.slow
def test_the_search_in_the_docs_gives_one_table_with_a_row_for_each_method(mnorm, coral, sweeps_in_process):
    Path("methods.yaml").write_text(blocks(PAGES["extending.md"], "yaml")[0])
    _, config, *small = words([DOMAINS])
    mnorm("sweep methods.yaml --search.trials 2 --data.target ink --config", Path(config), *small)
    erm, own = (
        [results(trial)["config"]["model"] for trial in sorted(Path("lightning_logs").glob(f"*/*{name}*/trial=*"))]
        for name in ("ERM", "CORAL")
    )
    assert [trial["lr"] for trial in erm] == [trial["lr"] for trial in own]
    assert len({trial["coral_weight"] for trial in own}) == 2
    lines = csv_lines(mnorm, "--select source_validation --baseline ERM")
    assert [line["name"] for line in lines] == ["ERM", "CORAL"]
    assert float(lines[1]["difference"]) == pytest.approx(float(lines[1]["accuracy"]) - float(lines[0]["accuracy"]))
    assert "coral_weight" in lines[1]["selected"]


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one(mnorm, coral):
    command = f"fit {DOMAINS} {EXACT} --algorithm coral.CORAL --model.coral_weight 10"
    mnorm(command, "--run_dir one")
    run_process(command, "--run_dir two --trainer.devices 2")
    assert_close_runs("two", "one")
