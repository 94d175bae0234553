"""Any data set goes with any setting, and imports flow one way."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
from jsonargparse import ArgumentParser

import data_modules
from data_modules.batches import SPLITS
from data_modules.datasets.named_domains import PACSDataSet
from data_modules.datasets.splits import ImageSplit
from data_modules.pairings import pairing
from data_modules.settings.few_shot_domains import FewShotDomainsDataModule
from data_modules.settings.images import ImageDataModule
from tests.command import results
from tests.data_modules import trees

ORDER = ["storage", "copies", "seen", "datasets", "sampling", "settings", "pairings", "__init__"]


def keys_of(module):
    parser = ArgumentParser()
    parser.add_class_arguments(module, "data", skip={"transform"}, fail_untyped=False)
    return parser.get_defaults().data.as_dict()


def test_a_pairing_that_is_not_exported(tmp_path):
    @pairing(PACSDataSet, image_size=8, ways=2)
    class FewShotPACS(FewShotDomainsDataModule):
        """PACS in episodes."""

    assert keys_of(FewShotPACS).items() >= {"lists": None, "image_size": 8, "ways": 2, "shots": 1}.items()
    data = FewShotPACS(trees.tree(tmp_path, trees.PACS_DOMAINS, classes=8, images=2), target="photo", queries=2)
    assert [len(classes) for classes in data.classes.values()] == [4, 2, 2]
    assert data.sampler("test")(0).support_domains.tolist() == [0, 1, 2, 0, 1, 2]


def test_a_new_setting_gets_the_decoding_and_the_rule_on_copies(tmp_path):
    class ByDomain(ImageDataModule):
        spec = None

        def split(self, index):
            return ImageSplit({s: np.flatnonzero(index.domains == n) for n, s in enumerate(SPLITS)}, "by domain")

    trees.save(trees.pacs(tmp_path, images=2) / "cartoon" / "dog" / "0.png", "photo/dog/0.png")
    assert ByDomain(data_set=PACSDataSet(tmp_path), image_size=8).contents.left_out() == {"val": 1}


@pytest.mark.parametrize("module", data_modules.DATASETS.values())
def test_every_argument_is_a_key_with_help(module):
    assert issubclass(module, pl.LightningDataModule)
    assert keys_of(module).keys() >= {"image_size", "batch_size", "eval_seed", "keep_apart"}
    for name in inspect.signature(module).parameters.keys() - {"kwargs"}:
        assert inspect.getdoc(module).partition(f"    {name}: ")[2].partition("\n")[0].strip(), name


def test_a_users_subclass_keeps_the_keys_and_an_unknown_argument_is_an_error():
    assert keys_of(Mine).items() >= {"colour": "red", "root": "data", "split_names": None, "ways": 5}.items()
    with pytest.raises(TypeError, match="shot"):
        Mine(shot=1)


class Mine(data_modules.FolderFewShot):
    def __init__(self, colour: str = "red", **kwargs):
        super().__init__(**kwargs)


def test_the_preset_of_an_ordinary_classifier_takes_a_dataset_without_domains(mnorm):
    small = "--model.pretrained null --model.backbone conv4 --model.filters 2 --model.norm cbn --model.probe_images 4"
    data = "--dataset torchvision.datasets.ImageFolder --data.image_size 16 --data.root"
    mnorm("fit --config folder_classes.yaml --trainer.max_steps 1 --run_dir run", small, data, trees.tree(Path("mine")))
    assert results("run")["protocol"]["images"] == {"train": 4, "val": 4, "test": 4}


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
