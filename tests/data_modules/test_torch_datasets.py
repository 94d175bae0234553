"""A torch Dataset gives the same data as the same images in folders, or one error that names the cause."""

import pickle
import random
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from data_modules import DataError, FolderFewShotDomains, TorchDomains, TorchFewShot, TorchFewShotDomains
from data_modules.sampling.loading import BatchSlice
from tests.data_modules import trees

SHAPE = {"ways": 2, "queries": 2, "image_size": 8}


class Items(Dataset):
    """`count` items, each made by `item(number)`. It cannot be pickled, and works only on the thread that made it."""

    def __init__(self, item, count=24, **attributes):
        self.item, self.count, self.lock, self.thread = item, count, threading.Lock(), threading.get_ident()
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        assert threading.get_ident() == self.thread
        return self.item(number)


def picture(number):
    return trees.picture(str(number))


def item(number):
    return picture(number), number % 2, number % 3


def pixels(data):
    return data.cache[np.arange(len(data.index.names))].permute(0, 2, 3, 1).numpy()


def fingerprint(dataset):
    return TorchFewShot(dataset, image_size=8).protocol().fingerprint


def test_episodes_equal_those_of_the_same_images_in_folders(tmp_path):
    folders = FolderFewShotDomains(trees.tree(tmp_path, "abc", classes=8), target="b", **SHAPE)
    cells = [(domain, f"class {label:02}", n) for n in range(3) for label in reversed(range(8)) for domain in "cab"]
    items = [(trees.picture(f"{domain}/{name}/{n}.png"), name, domain) for domain, name, n in cells]
    data = TorchFewShotDomains(items, target="b", **SHAPE)
    assert data.protocol().training_split == folders.protocol().training_split
    for split in ("train", "val", "test"):
        for number in range(5):
            torch.testing.assert_close(data.sampler(split)(number), folders.sampler(split)(number), rtol=0, atol=0)


COLOUR = np.array(picture(0))
GREY = COLOUR[..., 0]
PLANES = torch.from_numpy(COLOUR).permute(2, 0, 1)
AS_COLOUR = np.dstack([GREY] * 3)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (picture(0), COLOUR),
        (COLOUR, COLOUR),
        (COLOUR / 255, COLOUR),
        (COLOUR[..., ::-1], COLOUR[..., [2, 1, 0]]),
        (PLANES, COLOUR),
        ((PLANES / 255).requires_grad_(), COLOUR),
        ((PLANES / 255).half(), COLOUR),
        (torch.ones(3, 5, 20, dtype=torch.bfloat16), np.full((8, 8, 3), 255)),
        (GREY, AS_COLOUR),
        (GREY[..., None], AS_COLOUR),
        (PLANES[0], AS_COLOUR),
        (PLANES[:1] / 255, AS_COLOUR),
        (Image.fromarray(GREY.astype(np.float32) / 255), AS_COLOUR),
        (np.dstack([COLOUR, np.full_like(GREY, 255)]), COLOUR),
        (torch.zeros(4, 8, 8), np.full((8, 8, 3), 255)),
    ],
)
def test_every_kind_of_image(image, expected, tmp_path):
    assert np.array_equal(pixels(TorchFewShot([(image, 0)], image_size=8, cache_dir=tmp_path))[0], expected)


def test_names_come_from_the_dataset_also_through_subsets():
    def named(number):
        return picture(number), torch.tensor(number % 4), np.int64(number % 3)

    whole = Items(named, 48, classes=["zebra", "unused", "crane", "crane"], domains=["night", "day", "dusk"])
    subset = Subset(Subset(whole, [number for number in range(48) if number % 4 != 1]), range(36))
    for target in ("Day", "1"):
        data = TorchDomains(subset, target=target, image_size=8)
        assert (data.spec["classes"], data.spec["sources"]) == (["zebra", "crane (2)", "crane (3)"], ["night", "dusk"])
    (batch,) = data.test_dataloader()
    assert len(batch.ids) == 12
    for image, label, number in zip(batch.images, batch.labels.tolist(), batch.ids.tolist(), strict=True):
        expected, original_label, domain = subset[number]
        assert np.array_equal(image.permute(1, 2, 0), expected)
        assert ([0, 2, 3][label], 1) == (original_label, domain)


@pytest.mark.parametrize("domains", [None, 3, torch.arange(36) % 3, ["x"] * 12 + ["y"] * 24])
def test_without_a_list_of_names_numbers_are_names_and_keep_their_order(domains):
    dataset = Items(lambda number: (picture(number), number % 12, number // 12 - 1), 36, domains=domains)
    data = TorchDomains(dataset, target="-1", image_size=8)
    assert (data.spec["classes"], data.spec["sources"]) == ([str(label) for label in range(12)], ["0", "1"])
    assert data.protocol().images == {"train": 22, "val": 2, "test": 12}


def test_torchvisions_image_folder_and_a_tensor_dataset(tmp_path):
    folder = ImageFolder(trees.tree(tmp_path, classes=8), v2.PILToTensor())
    tensors = TensorDataset(torch.stack([image for image, _ in folder]) / 255, torch.tensor(folder.targets))
    assert TorchFewShot(folder, **SHAPE).scanned.class_names == [f"class {label:02}" for label in range(8)]
    assert fingerprint(folder) == fingerprint(tensors)


def test_the_fingerprint_and_the_cache_follow_the_contents():
    items = [item(number) for number in range(24)]
    before = fingerprint(items)
    assert fingerprint(Items(item)) == before == fingerprint(items)  # which also shows that no image was closed
    assert fingerprint([*items[:23], (picture(23), 0, 2)]) != before
    assert fingerprint([*items[:23], (picture(23), 1, 0)]) != before
    items[23][0].putpixel((0, 0), (1, 2, 3))
    assert fingerprint(items) != before
    assert pixels(TorchFewShot(items, image_size=8))[23, 0, 0].tolist() == [1, 2, 3]

    indexed = Image.new("P", (8, 8))
    for colour in ([9, 8, 7], [4, 5, 6]):
        indexed.putpalette(colour)
        assert pixels(TorchFewShot([(indexed, 0)], image_size=8))[0, 0, 0].tolist() == colour


def test_workers_get_the_cache_and_not_the_dataset():
    domains = TorchDomains(Items(item), target="2", image_size=8)
    few_shot = TorchFewShot(Items(lambda number: (picture(number), number % 8)), **SHAPE)
    for data in (domains, few_shot):
        draw, batches = pickle.loads(pickle.dumps((data.training_batches(), data.evaluation_batches("test"))))
        torch.testing.assert_close(draw(BatchSlice(0, range(4))), data.training_batches()(BatchSlice(0, range(4))))
        torch.testing.assert_close(batches[0], data.evaluation_batches("test")[0])


def test_the_global_generators_are_left_alone(tmp_path):
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def after(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        action()
        return draws()

    data = TorchDomains(Items(lambda number: draws() and item(number)), target="0", image_size=8, cache_dir=tmp_path)
    assert after(lambda: data.setup("fit")) == after(lambda: None)


def test_images_are_not_kept_in_memory(tmp_path):
    data = TorchFewShot(Items(lambda n: (np.zeros((128, 128, 3), np.uint8), n % 8), 200), cache_dir=tmp_path)
    tracemalloc.start()
    data.protocol()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 112 * 112 * 3 / 4


def test_items_that_raise_are_named_and_skipped_only_on_request():
    dataset = Items(lambda number: item(number) if number != 5 else {}["lost.png"])
    with pytest.raises(DataError, match=r"(?s)1 images cannot be read.*dataset\[5\]: KeyError: 'lost.png'"):
        TorchDomains(dataset, target="2", image_size=8).setup("fit")
    protocol = TorchDomains(dataset, target="2", image_size=8, skip_broken=True).protocol()
    assert (protocol.skipped_images, protocol.images["test"]) == (["dataset[5]"], 7)


@pytest.mark.parametrize(("second_read", "message"), [(item, "random transforms"), ({}.pop, "and then raised Key")])
def test_one_item_that_changes_between_reads_is_never_cached(tmp_path, second_read, message):
    dataset = Items(item, 100)
    data = TorchFewShot(dataset, image_size=8, cache_dir=tmp_path)
    _ = data.scanned
    dataset.item = lambda number: second_read(0) if number == 77 else item(number)
    with pytest.raises(DataError, match=message):
        data.protocol()
    assert np.array_equal(pixels(TorchFewShot(Items(item, 100), image_size=8, cache_dir=tmp_path))[77], picture(77))


class Stream(IterableDataset):
    def __iter__(self):
        yield item(0)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Stream(), "Stream is an IterableDataset.*Use a map-style"),
        (Items, "the class Items. Pass an instance"),
        (DataLoader([1]), "of type DataLoader. Pass a map-style"),
        (Items(item, 0), "Items is empty"),
        (Items(lambda n: 1 / 0), "No item of Items can be read.*ZeroDivisionError"),
        (Items(lambda n: (v2.RandomHorizontalFlip()(picture(n)), 0, 0), 1), "Remove its random transforms"),
        (Items(lambda n: (np.random.rand(8, 8), 0, 0)), "Remove its random transforms"),
        ([(torch.tensor([[-2.0, 2.5]]), 0, 0)], "from -2 to 2.5, outside 0..1. Remove any Normalize"),
        ([(torch.full((2, 2), torch.nan), 0, 0)], "from nan to nan"),
        ([(PLANES.long(), 0, 0)], "dtype int64"),
        ([(torch.from_numpy(COLOUR), 0, 0)], r"a tensor of shape \(8, 8, 3\).*\(C, H, W\)"),
        ([(PLANES.numpy(), 0, 0)], r"an array of shape \(3, 8, 8\).*\(H, W, C\)"),
        ([(PLANES[None], 0, 0)], r"shape \(1, 3, 8, 8\)"),
        ([("cat.png", 0, 0)], "image of list.0. is a value of type str"),
        ([{"image": COLOUR, "label": 0}], r"type dict. Return \(image, label\)"),
        ([(COLOUR, 0, 0, 0)], "returned 4 values"),
        ([(COLOUR, torch.tensor([0, 1]), 0)], r"label of list.0. is a tensor of shape \(2,\)"),
        ([(COLOUR, 0, 0.5)], "domain of list.0. is a value of type float"),
        ([(COLOUR, 0, 0), (COLOUR, "cat", 1)], "mix ints and strings"),
        ([(COLOUR, 0, 0), (COLOUR, 0)], "Only some items"),
        (Items(item, classes=["only"]), "the label 1, but its `classes` has names only for 0 to 0"),
        ([(COLOUR, 0), (COLOUR, 1)], r"Return \(image, label, domain\)"),
        ([(COLOUR, 0, 1), (COLOUR, 1, 2)], "has no domain '0'. Set --data.target to one of: 1, 2"),
    ],
)
@pytest.mark.parametrize("module", [TorchDomains, TorchFewShotDomains])
def test_unusable_datasets(module, dataset, message):
    with pytest.raises(DataError, match=message):
        _ = module(dataset, target="0", image_size=8).spec
