"""What users' own training loops saved with earlier releases."""

import io
import os
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.algorithms import DomainGeneralization
from mnorm.migrations import migrate_checkpoint, read_pickled_networks
from mnorm.testing.networks import as_if_trained
from tests.algorithms.tasks import spec_for


def stored(archive, name):
    return io.BytesIO(zipfile.ZipFile(Path(__file__).parents[1] / "released" / archive).read(name))


@pytest.mark.parametrize(
    ("key", "name", "options"), [("metanorm", "metanorm_gated", {"layers": 1, "hidden": 2}), ("instcal", "instcal", {})]
)
@pytest.mark.parametrize("prefix", ["", "encoder."])
def test_a_state_dict_loads_alone_or_inside_a_users_module(key, name, options, prefix):
    saved = torch.load(stored("d9cd579.zip", "state_dicts.pt"))
    original = as_if_trained(nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))
    network, state = mnorm.convert(original, name, **options).eval(), saved[key]["state_dict"]
    holder = nn.ModuleDict({"encoder": network}) if prefix else network
    holder.load_state_dict({prefix + key: value for key, value in state.items()} if prefix else state)
    assert_close(network(saved["images"]), saved[key]["output"])
    assert [(int(layer.num_batches_tracked), layer.tracks_statistics) for layer in network[::2]] == [(1, True)] * 2


@pytest.mark.parametrize("name", ["metanorm", "metanorm_gated", "metanorm_site", "metanorm_direct"])
def test_each_form_of_format_2_gives_its_outputs_and_can_be_saved_again(name):
    saved = torch.load(stored("781fc87.zip", "state_dicts.pt"))

    def loaded(state):
        original = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        network = mnorm.convert(original, name, layers=1, hidden=2).eval()
        network.load_state_dict(state)
        assert_close(network(saved["images"]), saved[name]["output"])
        return network

    loaded(loaded(saved[name]["state_dict"]).state_dict())
    loaded(read_pickled_networks(stored("781fc87.zip", f"{name}.pt")))


def test_a_network_that_was_saved_whole_gives_its_state_dict():
    saved = read_pickled_networks(stored("v1.zip", "network.pt"))
    network = mnorm.convert(nn.BatchNorm2d(3), "metanorm", hidden=2).eval()
    # Its weights are random, and without a count they would be taken for ones that were trained on tasks alone.
    network.load_state_dict(saved["network"] | {"backbone.num_batches_tracked": torch.tensor(1)})
    assert_close(network(saved["images"]), saved["output"])


def test_that_reader_calls_nothing_that_a_file_names(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    torch.save([Planted(), torch.ones(1)], tmp_path / "file.pt")
    assert read_pickled_networks(tmp_path / "file.pt")[1] == 1
    assert not (tmp_path / "planted").exists()
    torch.load(tmp_path / "file.pt", weights_only=False)
    assert (tmp_path / "planted").exists()


def test_a_checkpoint_from_when_only_batch_norm_2d_was_converted(tmp_path):
    trunk = [nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten()]
    neck, batch, spec = nn.BatchNorm1d(16), torch.rand(3, 3, 16, 16), spec_for("domain_generalization")
    neck(3 * torch.randn(8, 16) + 2)
    trained = DomainGeneralization(spec, norm="ln", backbone=nn.Sequential(*trunk))
    trained.network.append(neck)
    checkpoint = torch.load(stored("v1.zip", "runs/domains/checkpoints/best.ckpt"))
    checkpoint["hyper_parameters"] |= {"spec": spec, "norm": "ln", "norm_options": {}, "backbone": "mine.Net"}
    state = trained.state_dict()
    checkpoint["state_dict"] = {key.replace("network.", "network.backbone."): value for key, value in state.items()}
    torch.save(checkpoint, tmp_path / "stored.ckpt")
    backbone = nn.Sequential(*trunk, nn.BatchNorm1d(16))
    loaded = DomainGeneralization.load_from_checkpoint(tmp_path / "stored.ckpt", backbone=backbone)
    assert_close(loaded.eval()(batch), trained.eval()(batch))
    assert migrate_checkpoint(checkpoint)["state_dict"].keys() == loaded.state_dict().keys()
