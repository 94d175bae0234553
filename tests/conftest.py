import gc
import os
from pathlib import Path

import pytest
import torch
import torchvision

from tests.command import Command
from tests.data_modules import trees

pytest_plugins = ["tests.server"]


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MNORM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection walks through all that torch has imported


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # a test that calls seed_everything leaves its seed there
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("MNORM_TEST_DATA", "unset")).absolute()
    if not (folder / "pacs_112px.zip").is_file():
        pytest.skip("needs real images: set MNORM_TEST_DATA, as CONTRIBUTING.md describes")
    return folder


@pytest.fixture(scope="session")
def _shared_runs(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture
def mnorm(tmp_path, monkeypatch, capsys, _shared_runs):
    """The real command, in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return Command(capsys, _shared_runs)


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """Runs a sweep's fits and tests without starting a new Python for each. Gives the kinds of those that ran."""
    calls = []
    monkeypatch.setattr("mnorm.sweeps.launchers.call_in_worker", lambda job: calls.append(job.args[0].kind) or job())
    return calls


@pytest.fixture(scope="session")
def resnet_weights(tmp_path_factory):
    """A file of ResNet-18 weights whose running statistics have seen data, as pretrained ones have."""
    torch.manual_seed(0)
    resnet = torchvision.models.resnet18()
    with torch.no_grad():
        for _ in range(20):
            resnet(torch.randn(8, 3, 32, 32))
    path = tmp_path_factory.mktemp("weights") / "resnet18.pth"
    torch.save(resnet.state_dict(), path)
    return path


@pytest.fixture(scope="session")
def domainnet_root(real_data, tmp_path_factory):
    return trees.domainnet(tmp_path_factory.mktemp("domainnet"), real_data / "lists")


@pytest.fixture(scope="session")
def _meta_dataset_tree(real_data, tmp_path_factory):
    return trees.meta_dataset(tmp_path_factory.mktemp("records"), real_data / "lists")


@pytest.fixture
def meta_dataset_root(_meta_dataset_tree, monkeypatch):
    # The made-up CIFAR files cannot have the official checksums.
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    return _meta_dataset_tree
