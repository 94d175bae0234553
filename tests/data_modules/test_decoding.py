"""Files as cameras and scanners write them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from data_modules import DataError, FolderDomains, FolderFewShot, TorchFewShot
from data_modules.storage.decoding import Preprocessing, open_image
from tests.data_modules import trees


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file


def exif(*tags):
    """Each tag is (number, type, count, value)."""
    entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


TURNED = (0x0112, 3, 1, 6)
ODD_EXIF = {  # the data, and whether its orientation can still be read
    "zeros": (b"Exif\0\0" + bytes(16), False),
    "cut": (b"Exif\0\0II*\0\x08", False),
    "text for a number": (exif(TURNED, (0x011A, 2, 2, ord("x"))), True),
    "a pointer to nowhere": (exif(TURNED, (0x8769, 4, 1, 9999)), True),
    "orientation 0": (exif((0x0112, 3, 1, 0)), False),
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("case", ODD_EXIF)
def test_sound_pixels_are_read_whatever_their_exif(kind, case):
    (data, is_turned), image = ODD_EXIF[case], trees.picture("x")
    plain = np.array(Image.open(encoded(image, kind)))
    assert np.array_equal(Preprocessing(8)(open_image(encoded(image, kind, exif=data))), np.rot90(plain, -is_turned))


def test_a_datasets_image_with_odd_exif_is_not_broken():
    image = Image.open(encoded(trees.picture("x"), "PNG", exif=ODD_EXIF["zeros"][0]))
    assert TorchFewShot([(image, 0), (image, 1)], image_size=8).cache.broken == {}


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_once(kind, orientation):
    file = encoded(trees.picture("x"), kind, exif=exif((0x0112, 3, 1, orientation)))
    assert np.array_equal(Preprocessing(8)(open_image(file)), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize("name", ["photo.HEIC", "photo.heif"])
def test_a_phones_photo_is_read_upright(tmp_path, name):
    upright = np.zeros((64, 64, 3), np.uint8)
    upright[:32] = (200, 100, 50)
    stored = Image.fromarray(np.rot90(upright))
    stored.save(trees.tree(tmp_path, classes=2, images=1) / "class 01" / name, "HEIF", exif=exif(TURNED))
    pixels = FolderFewShot(tmp_path, image_size=8).cache[np.array([2])][0]
    assert pixels[:, 1, 1].tolist() == pytest.approx([200, 100, 50], abs=4)
    assert pixels[:, 6, 1].tolist() == pytest.approx([0, 0, 0], abs=4)


def test_a_pillow_without_avif_reads_the_other_formats(monkeypatch):
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    assert open_image(encoded(trees.picture("x"), "TIFF")).format == "TIFF"
    with pytest.raises(ValueError, match="none of JPEG"):
        open_image(io.BytesIO(b"<html>"))


def deep_images(root, brightest, suffix="png"):
    for domain, value in brightest.items():
        for label, divisor in (("x", 1), ("y", 3), ("z", 200)):
            (root / domain / label).mkdir(parents=True)
            Image.fromarray(np.full((4, 4), value // divisor, np.uint16)).save(root / domain / label / f"0.{suffix}")
    return lambda **options: FolderDomains(root, target="a", image_size=4, **options)


def about_depth(data):
    return [line for line in data.describe() if "16-bit" in line]


@pytest.mark.parametrize(("bits", "suffix"), [(10, "png"), (12, "tif")])
def test_few_bits_in_16_bit_files_are_named_and_the_setting_restores_their_contrast(tmp_path, bits, suffix):
    data = deep_images(tmp_path, {"a": 2**bits - 1, "b": 500}, suffix)
    assert [line.rpartition("Set ")[2] for line in about_depth(data())] == [f"--data.bit_depth {bits}."] * 2
    mended = data(bit_depth=bits)
    assert mended.cache[np.array([0, 1])][:, 0, 0, 0].tolist() == [255, 85]
    assert about_depth(mended) == []
    assert mended.protocol().fingerprint != data().protocol().fingerprint
    assert Preprocessing(**mended.spec["preprocessing"]).bit_depth == bits
    with pytest.raises(DataError, match=f"a/x/0.{suffix} has values of {bits} bits. Set --data.bit_depth {bits}"):
        data(bit_depth=9).setup("fit")


def test_only_a_domain_without_any_bright_image_draws_the_warning(tmp_path):
    data = deep_images(tmp_path, {"a": 60_000, "b": 1000})
    (warning,) = about_depth(data())
    assert "images of b hold values of 10 bits" in warning
    assert about_depth(data(bit_depth=16)) == []


def test_few_bits_in_16_bit_colour_are_named(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"\0" + struct.pack(">3H", 1023, 500, 0)
    chunks = map(chunk, (b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND"))
    (trees.tree(tmp_path, "ab") / "a" / "class 00" / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    (warning,) = about_depth(FolderDomains(tmp_path, target="a", image_size=4))
    assert "colour images of a hold values of at most 10 bits" in warning
