import errno
import io
import os
import pickle
import shutil
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from data_modules import DataError, FolderFewShot
from data_modules.storage.cache import ImageCache
from data_modules.storage.decoding import Preprocessing, open_image, pixel_limit
from data_modules.storage.index import ImageFile, ImageIndex
from tests.data_modules import trees


def decoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Preprocessing(4)(open_image(file))


def palette(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (4, 4), 77), "PNG", (77, 77, 77)),
        (Image.new("1", (4, 4), 1), "PNG", (255, 255, 255)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "TIFF", (100, 100, 100)),
        (palette(), "GIF", (200, 100, 50)),
        (palette(transparency=1), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 100, 255, 51)), "PNG", (204, 224, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
    ],
)
def test_every_kind_of_image_gives_the_colour_that_a_viewer_shows(image, kind, colour):
    assert decoded(image, kind).tolist() == [[list(colour)] * 4] * 4


def test_exif_rotation_is_applied():
    upright, exif = trees.picture("x", 4), Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    assert np.array_equal(decoded(upright.rotate(90), "PNG", exif=exif), upright)


def test_meta_datasets_filter_keeps_the_corners():
    ramp = Image.fromarray(np.tile(np.array([0, 90], np.uint8), (2, 1)))
    assert Preprocessing(4, 1, "aligned_bilinear")(ramp)[0, :, 0].tolist() == [0, 30, 60, 90]


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)) + chunk(b"IDAT")


def test_the_size_limit_is_above_any_camera():
    with pixel_limit():
        assert open_image(io.BytesIO(png_header(20_000))).size == (20_000, 20_000)


def test_broken_images_are_all_named_and_skipped_only_on_request(tmp_path):
    root = trees.tree(tmp_path, classes=8, images=7)
    folder = root / "class 00"
    (folder / "0.png").write_bytes(b"")
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:100])
    (folder / "2.png").write_bytes(png_header(30_000))
    (folder / "3.png").unlink()
    (folder / "3.png").symlink_to("gone")
    (folder / "4.png").rename(folder / "4.jpg")  # the wrong extension is no fault

    with pytest.raises(DataError) as refusal:
        FolderFewShot(root).setup("fit")
    lines = str(refusal.value).splitlines()
    assert "4 images cannot be read" in lines[0]
    for line, fact in zip(
        lines[1:], ("0.png: empty", "1.png: image file is tr", "2.png: larger than 500", "3.png: No such"), strict=True
    ):
        assert fact in line

    data = FolderFewShot(root, skip_broken=True, ways=2, queries=2)
    assert data.protocol().skipped_images == [f"class 00/{number}.png" for number in range(4)]
    episodes = [data.sampler(split)(number) for split in ("train", "val", "test") for number in range(20)]
    assert all(episode.query_images.flatten(1).any(1).all() for episode in episodes)


class Counting:
    def __init__(self, count, fail_at=None):
        self.opened, self.fail_at = 0, fail_at
        files = (ImageFile("", "c", f"c/{n:05}", f"c/{n:05}", 0) for n in range(count))
        self.index = ImageIndex.of(files, open=self.open, identify=str)

    def open(self, name):
        self.opened += 1
        if self.opened == self.fail_at:
            raise KeyboardInterrupt
        return trees.picture(name)


def test_pixels_are_decoded_once_even_by_two_at_a_time(tmp_path):
    source = Counting(300)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: ImageCache(source.index, Preprocessing(8), tmp_path), range(2))
    assert source.opened == 300
    assert np.array_equal(second[np.array([299])][0].permute(1, 2, 0), trees.picture("c/00299"))
    assert len(pickle.dumps(second)) < 1000  # a worker gets the path, not the pixels
    other_filter = ImageCache(source.index, Preprocessing(5, resample="lanczos"), tmp_path)
    assert (
        other_filter.fingerprint
        != ImageCache(source.index, Preprocessing(5), tmp_path).fingerprint
        != first.fingerprint
    )


def test_an_interrupted_or_cut_cache_is_built_again(tmp_path):
    source = Counting(600, fail_at=400)
    with pytest.raises(KeyboardInterrupt):
        ImageCache(source.index, Preprocessing(8), tmp_path)
    cache = ImageCache(source.index, Preprocessing(8), tmp_path)
    cache.path.write_bytes(b"cut")
    rebuilt = ImageCache(source.index, Preprocessing(8), tmp_path)
    unbroken = ImageCache(Counting(600).index, Preprocessing(8), tmp_path / "other")
    assert rebuilt.path.read_bytes() == unbroken.path.read_bytes()
    assert np.array_equal(rebuilt[np.array([599])][0].permute(1, 2, 0), trees.picture("c/00599"))


def test_a_failed_read_is_tried_again_and_floats_are_refused(tmp_path):
    def failing(name):
        raise OSError(errno.EIO, "Input/output error")

    index = Counting(1).index
    assert ImageCache(replace(index, open=failing), Preprocessing(8), tmp_path).broken == {0: "Input/output error"}
    assert ImageCache(index, Preprocessing(8), tmp_path).broken == {}
    with pytest.raises(ValueError, match="floats"):
        decoded(Image.new("F", (4, 4), 0.5), "TIFF")


def test_a_changed_file_is_noticed(tmp_path):
    root = trees.tree(tmp_path)
    before = FolderFewShot(root, image_size=8).cache[np.array([0])]
    trees.save(root / "class 00" / "0.png", "another picture")
    assert not torch.equal(FolderFewShot(root, image_size=8).cache[np.array([0])], before)


def test_the_memory_of_a_build_does_not_grow_with_the_images(tmp_path):
    peaks = []
    for count in (300, 1500):
        index = replace(Counting(count).index, open=lambda _: Image.new("RGB", (64, 64)))
        tracemalloc.start()
        ImageCache(index, Preprocessing(64), tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peaks) < 1500 * 64 * 64 * 3 / 4


def first_pixels(root, cache_dir):
    return FolderFewShot(root, image_size=8, cache_dir=cache_dir).cache[np.array([0])][0].permute(1, 2, 0)


@pytest.mark.parametrize("pattern", ["images/*.uint8", "images/*.npz", "hashes/*", "unpacked/*.size"])
@pytest.mark.parametrize("damage", [lambda old: bytes(len(old)), lambda old: bytes([old[0] ^ 1]) + old[1:]])
def test_a_damaged_cache_of_the_right_size_is_built_again(tmp_path, pattern, damage):
    archive, cache = trees.zipped(trees.tree(tmp_path / "mine", classes=2, images=1)), tmp_path / "cache"
    first_pixels(archive, cache)
    for path in cache.glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(first_pixels(archive, cache), trees.picture("class 00/0.png"))


def test_a_remembered_hash_that_is_damaged_into_another_hash_is_not_believed(tmp_path):
    root, cache = trees.tree(tmp_path / "mine", classes=2, images=1), tmp_path / "cache"
    first_pixels(root, cache)
    (note,) = cache.glob("hashes/*")
    note.write_text("0" * 8 + note.read_text()[8:])
    assert np.array_equal(first_pixels(root, cache), trees.picture("class 00/0.png"))


def test_files_that_vanish_from_an_unpacked_archive_are_unpacked_again(tmp_path):
    archive, cache = trees.zipped(trees.tree(tmp_path / "mine")), tmp_path / "cache"
    os.unlink(FolderFewShot(archive, cache_dir=cache).scanned.sources[0])
    assert len(FolderFewShot(archive, cache_dir=cache).scanned.names) == 12


def test_an_archive_is_known_by_its_content_and_not_by_its_size_and_time(tmp_path):
    root, cache = tmp_path / "mine", tmp_path / "cache"
    for name in ("one picture", "another"):
        trees.save(trees.tree(root) / "class 00" / "0.png", name)
        os.utime(archive := trees.zipped(root, "tar"), (0, 0))
        assert np.array_equal(first_pixels(archive, cache), trees.picture(name))


@pytest.mark.parametrize("as_archive", [False, True])
def test_a_complete_cache_is_used_read_only_even_if_it_and_the_images_were_copied(tmp_path, monkeypatch, as_archive):
    root = trees.tree(tmp_path / "first" / "mine")
    name = trees.zipped(root).name if as_archive else root.name
    first_pixels(root.with_name(name), root.with_name("cache"))
    shared = shutil.copytree(tmp_path / "first", tmp_path / "shared")

    def read_only(opener, writes):
        def refusing(path, how="r", *args, **kwargs):
            if str(path).startswith(str(shared)) and writes(how):
                raise OSError(errno.EROFS, "Read-only file system")
            return opener(path, how, *args, **kwargs)

        return refusing

    # Permissions would not stop root, who runs the tests in a container.
    monkeypatch.setattr(io, "open", read_only(io.open, lambda mode: "r" not in mode))
    monkeypatch.setattr(os, "open", read_only(os.open, lambda flags: flags & os.O_CREAT))
    assert np.array_equal(first_pixels(shared / name, shared / "cache"), trees.picture("class 00/0.png"))
    with pytest.raises(DataError, match=r"Read-only file system\)\. Set --data.cache_dir"):
        FolderFewShot(shared / name, image_size=9, cache_dir=shared / "cache").setup("fit")


def test_a_file_that_changes_during_the_build_is_not_cached_as_its_old_content(tmp_path, monkeypatch):
    root, build = trees.tree(tmp_path / "mine"), ImageCache._build

    def late(*args):
        trees.save(root / "class 00" / "0.png", "another")
        return build(*args)

    with monkeypatch.context() as patch:
        patch.setattr(ImageCache, "_build", late)
        with pytest.raises(DataError, match="changed while they were read"):
            first_pixels(root, tmp_path / "cache")
    assert np.array_equal(first_pixels(trees.tree(root), tmp_path / "cache"), trees.picture("class 00/0.png"))
