"""Data sets on disk, made from names: the real ones where tests have them."""

import csv
import io
import json
import pickle
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import tfrecord
from PIL import Image

PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")


def picture(name, size=8):
    """Noise that depends on the name alone."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return Image.fromarray(rng.integers(0, 256, (size, size, 3), dtype=np.uint8))


def save(path, name=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(name or "/".join(path.parts[-3:])).save(path, "PNG")


def tree(root, domains=("",), classes=4, images=3, rename=lambda path: path):
    """`rename` changes a file's relative path and not its pixels."""
    names = [f"class {number:02}" for number in range(classes)] if isinstance(classes, int) else classes
    for domain in domains:
        for class_name in names:
            for number in range(images):
                name = f"{domain}/{class_name}/{number}.png".lstrip("/")
                save(root / rename(name), name)
    return root


def swap(first, second):
    """Exchanges the names of two files or folders."""
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def pacs(root, images=10):
    return tree(root, PACS_DOMAINS, ["dog", "elephant", "giraffe"], images)


def pacs_lists(folder, images=10):
    folder.mkdir(parents=True, exist_ok=True)
    for domain in PACS_DOMAINS:
        for part, numbers in (("train", range(3, images)), ("crossval", range(3))):
            classes = enumerate(["dog", "elephant", "giraffe"], 1)
            lines = [f"{domain}/{name}/{number}.png {label}\n" for label, name in classes for number in numbers]
            (folder / f"{domain}_{part}_kfold.txt").write_text("".join(lines))
    return folder


def zipped(folder, kind="zip"):
    return Path(shutil.make_archive(str(folder), kind, folder.parent, folder.name))


def officehome(root, lists):
    classes = (lists / "officehome" / "classes.txt").read_text().split()
    return tree(root / "OfficeHomeDataset_10072016", ("Art", "Clipart", "Product", "Real World"), classes, 2).parent


def domainnet(root, lists, most=4):
    """All real classes. Painting has its real file names; all domains have their real counts, up to `most`."""
    rows = list(csv.DictReader((lists / "domainnet" / "counts.csv").read_text().splitlines()))
    painting = [line for part in ("train", "test") for line in (lists / f"domainnet/painting_{part}.txt").open()]
    for domain in ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"):
        lines = []
        for row in rows:
            count = min(most, int(row.get(f"{domain}_train", 0)) + int(row[f"{domain}_test"]))
            made_up = [f"{domain}/{row['class']}/{domain}_{n}.jpg {row['label']}\n" for n in range(count)]
            real = [line for line in painting if f"/{row['class']}/" in line] if domain == "painting" else None
            lines += made_up if real is None else real[:most]
        for line in lines:
            save(root / line.rsplit(maxsplit=1)[0])
        save(root / domain / "bucket" / "not_in_the_lists.jpg")
        (root / f"{domain}_train.txt").write_text("".join(lines[::2]))
        (root / f"{domain}_test.txt").write_text("".join(lines[1::2]))
    return root


def write_records(path, images, label):
    """With the `tfrecord` package, so that the reader is tested against a writer that is not ours."""
    writer = tfrecord.TFRecordWriter(str(path))
    for image in images:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG")
        writer.write({"label": (label, "int"), "image": (encoded.getvalue(), "byte")})
    writer.close()


def meta_dataset(root, lists, images=3):
    """The real specs with every class cut to a few images, and MNIST and CIFAR in their own formats."""
    for path in (lists / "meta_dataset").iterdir():
        spec = json.loads(path.read_text())
        counts = spec["images_per_class"]
        for sizes in counts.values() if "TRAIN" in counts else [counts]:
            sizes.update(dict.fromkeys(sizes, images))
        folder = root / path.name.removesuffix("_dataset_spec.json")
        folder.mkdir(parents=True)
        (folder / "dataset_spec.json").write_text(json.dumps(spec))
        for class_id in spec["class_names"]:
            pictures = [picture(f"{folder.name}/{class_id}/{number}") for number in range(images)]
            write_records(folder / f"{class_id}.tfrecords", pictures, int(class_id))

    rng, raw = np.random.default_rng(0), root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        pixels, labels = rng.integers(0, 256, (30, 28, 28), dtype=np.uint8), np.arange(30, dtype=np.uint8) % 10
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 30, 28, 28) + pixels.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 30) + labels.tobytes())
    for folder, batch, meta, key, classes in (
        ("cifar-10-batches-py", "test_batch", "batches.meta", "label", 10),
        ("cifar-100-python", "test", "meta", "fine_label", 100),
    ):
        (root / folder).mkdir()
        pixels = rng.integers(0, 256, (3 * classes, 3072), dtype=np.uint8)
        (root / folder / batch).write_bytes(pickle.dumps({"data": pixels, f"{key}s": list(range(classes)) * 3}))
        (root / folder / meta).write_bytes(pickle.dumps({f"{key}_names": list(map(str, range(classes)))}))
    return root
