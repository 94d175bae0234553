import os
from pathlib import Path

import pytest
import torch
import torchvision

from mnorm.cli.main import main
from tests.command import Command
from tests.data_modules import trees


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MNORM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # TensorBoard reads event files in the order of their names: the second, the process, then a counter.
        # Only tests resume within a second in one process, where the counter must not gain a digit.
        patch.setattr("tensorboard.summary.writer.event_file_writer._global_uid._value", 10**6)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("MNORM_TEST_DATA", "unset")).absolute()
    if not (folder / "pacs_112px.zip").is_file():
        pytest.skip("needs real images: set MNORM_TEST_DATA, as docs/development.md describes")
    return folder


@pytest.fixture
def mnorm(tmp_path, monkeypatch, capsys):
    """The real command, in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """Spares each command of a sweep the start of a new Python. Gives the list of those that have run."""
    commands = []
    monkeypatch.setattr("mnorm.cli.sweep._call", lambda command, _: commands.append(command) or main(command))
    return commands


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
