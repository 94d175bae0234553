"""Any data set goes with any setting, and imports flow one way."""

import ast
from pathlib import Path

import pytest

import data_modules
from data_modules.datasets.pacs import PACSDataSet
from data_modules.settings.few_shot_domains import FewShotDomainsDataModule
from tests.data_modules import trees

ORDER = ["storage", "datasets", "sampling", "settings", "pairings", "legacy", "__init__"]


def test_a_pairing_that_is_not_exported(tmp_path):
    pacs = PACSDataSet(trees.tree(tmp_path, trees.PACS_DOMAINS, classes=8, images=2))
    data = FewShotDomainsDataModule(data_set=pacs, target="photo", ways=2, queries=2, image_size=8)
    assert data.describe()[0] == "PACS: 4 / 2 / 2 classes for training / validation / test"
    assert data.sampler("test")(0).support_domains.tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("module", data_modules.DATASETS.values())
def test_exported_classes_have_single_inheritance(module):
    assert all(len(parent.__bases__) == 1 for parent in module.__mro__ if issubclass(parent, data_modules.DataModule))


def test_imports_flow_one_way():
    root, rank = Path(data_modules.__file__).parent, {name: number for number, name in enumerate(ORDER, 1)}
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        names = [f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names]
        names += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        for package, *inside in (name.split(".") for name in names):
            assert package != "mnorm", path
            assert package != "pytorch_lightning" or layer in ("sampling", "settings"), path
            assert package != "data_modules" or rank.get(inside[0], 0) <= rank.get(layer, 0), path
