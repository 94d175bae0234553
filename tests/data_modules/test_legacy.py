"""Data sets that are written as a subclass of a setting, with the flat module paths, keep working."""

import pytest
from data_modules.domains import DomainsDataModule
from data_modules.downloading import google_drive
from data_modules.episodes import TaskClass
from data_modules.few_shot import FewShotDataModule, unrotated
from data_modules.few_shot_domains import FewShotDomainsDataModule
from data_modules.files import plain
from data_modules.index import ImageFile, ImageIndex
from data_modules.indexed import ImageDataModule
from data_modules.named_domains import NamedDomainsDataModule
from jsonargparse import ArgumentParser

import data_modules
from data_modules.batches import SPLITS
from tests.data_modules import trees


class Noise(ImageDataModule):
    title = "Noise"

    def __init__(self, classes: int = 8, image_size: int = 8, **kwargs):
        super().__init__(image_size=image_size, **kwargs)
        self.class_count = classes

    def scan(self):
        cells = [(domain, f"c{label}", n) for domain in "abc" for label in range(self.class_count) for n in range(5)]
        files = [ImageFile(d, c, f"{d}/{c}/{n}", source=f"{d}/{c}/{n}", stamp=1) for d, c, n in cells]
        return ImageIndex.of(files, open=trees.picture, identify=plain)


class NoiseFewShot(Noise, FewShotDataModule):
    def split_classes(self):
        labels = self.seeded_split(train=4, val=2)
        self.refuse_shared_classes(labels, "the noise", "")
        self.split_rule += ", by me"
        return unrotated(labels)


class NoiseFewShotDomains(NoiseFewShot, FewShotDomainsDataModule):
    pass


class NoiseDomains(Noise, DomainsDataModule):
    def split_source(self, domain):
        train, val = super().split_source(domain)
        self.split_rule += ", swapped"
        return val, train


class Letters(NamedDomainsDataModule):
    title = "Letters"
    domain_names = ("a", "b")
    archive = google_drive("unused", "letters.zip", "0")


@pytest.mark.parametrize(
    ("module", "options", "support"), [(NoiseFewShot, {}, 2), (NoiseFewShotDomains, {"target": "c"}, 4)]
)
def test_few_shot_subclasses(module, options, support):
    data = module(ways=2, queries=2, **options)
    data.setup("fit")
    assert data.describe()[:2] == [
        "Noise: 4 / 2 / 2 classes for training / validation / test",
        "Split: classes drawn with split_seed 0, by me",
    ]
    (episode,) = next(iter(data.test_dataloader()))
    assert episode.support_images.shape == (support, 3, 8, 8)


def test_a_domains_subclass():
    protocol = NoiseDomains(target="c").protocol()
    assert protocol.images == {"train": 8, "val": 72, "test": 40}
    assert protocol.split_rule == "10% of each source held out with split_seed 0, swapped"


def test_a_subclass_with_named_domains(tmp_path):
    data = Letters(trees.tree(tmp_path / "inside", "AB").parent, 8, target="b")
    assert data.describe()[0] == "Letters: 4 classes; 11 training and 1 validation images from a; 12 test images from b"


def test_a_subclass_of_an_exported_class_can_override_its_split():
    class InOrder(data_modules.GeneratedFewShot):
        def split_classes(self):
            self.split_rule = "in order"
            return {split: [TaskClass(label)] for label, split in enumerate(SPLITS)}

    data = InOrder(3, 2, 8)
    assert (data.protocol().split_rule, data.class_names("test")) == ("in order", ["glyph002"])


@pytest.mark.parametrize("module", [NoiseFewShotDomains, NoiseDomains, Letters])
def test_a_subclass_has_the_options_of_its_setting_and_none_for_a_data_set(module):
    options = ArgumentParser().add_class_arguments(module)
    assert {"target", "batch_size", "split_seed", "num_workers"} <= set(options)
    assert "data_set" not in options
