"""Files as cameras, scanners and microscopes write them."""

import io
import json
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from data_modules import DataError, FolderDomains, FolderFewShot, TorchFewShot
from data_modules.storage.decoding import Preprocessing, decode, open_image
from data_modules.storage.pixel_scale import fit_pixels
from data_modules.storage.reading import ReadingOptions, read_images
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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_scientific_tiff_is_turned_as_a_picture_is(orientation):
    grey, file = trees.picture("x").convert("L"), io.BytesIO()
    tifffile.imwrite(file, np.array(grey).astype(np.uint16) * 257, extratags=[(0x0112, 3, 1, orientation)])
    expected = ImageOps.exif_transpose(Image.open(encoded(grey, "PNG", exif=exif((0x0112, 3, 1, orientation)))))
    assert np.array_equal(Preprocessing(8, 1)(open_image(file))[..., 0], expected)


def test_meta_datasets_decoder_ignores_exif_but_a_users_photo_is_upright():
    file, preprocessing = encoded(trees.picture("x"), "PNG", exif=exif(TURNED)), Preprocessing(8, 3, "aligned_bilinear")
    assert np.array_equal(preprocessing(open_image(file)), trees.picture("x"))
    assert np.array_equal(decode(open_image, file, preprocessing), np.rot90(trees.picture("x"), -1))


def levels(channels):
    """(16, 16, C), where each channel has each of the 256 levels once."""
    rng = np.random.default_rng(channels)
    return np.dstack([rng.permutation(256).reshape(16, 16) for _ in range(channels)]).astype(np.uint8)


@pytest.fixture
def pixels(tmp_path):
    """Reads the files in `pixels.folder`. Gives the preprocessing that was found, and the (N, 16, 16, C) pixels."""

    def pixels(start=None, trained=False, **options):
        index = read_images(pixels.folder, tmp_path / "cache", ReadingOptions(**options), needs="images")
        found = fit_pixels(start or Preprocessing(16), index, tmp_path / "cache", trained)
        found = Preprocessing(**json.loads(json.dumps(found.as_dict())))
        return found, np.stack([decode(index.open, source, found) for source in index.sources])

    pixels.folder = tmp_path / "images"
    pixels.folder.mkdir()
    return pixels


def append_pages(path, values):
    for plane in values.transpose(2, 0, 1):
        tifffile.imwrite(path, plane, append=True)


WRITERS = {
    "imagej": lambda path, values: tifffile.imwrite(path, values.transpose(2, 0, 1), imagej=True),
    "ome": lambda path, values: tifffile.imwrite(path, values.transpose(2, 0, 1), ome=True, photometric="minisblack"),
    "bands": lambda path, values: tifffile.imwrite(
        path, values, photometric="minisblack", planarconfig="contig", compression="lzw"
    ),
    "appended": append_pages,
    "an array": lambda path, values: tifffile.imwrite(path, values),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("channels", [2, 3, 4, 6])
def test_every_channel_of_a_tiff_is_kept(pixels, writer, channels):
    WRITERS[writer](pixels.folder / "cell.tif", levels(channels))
    found, (image,) = pixels()
    assert found.channels == max(channels, 3)
    assert np.array_equal(image[..., :channels], levels(channels))


def test_an_arrays_fourth_channel_is_not_transparency_and_a_preview_is_no_channel(pixels):
    with tifffile.TiffWriter(pixels.folder / "field.tif") as tiff:
        tiff.write(levels(4), photometric="rgb")
        tiff.write(levels(3)[:4, :4], subfiletype=1)
    assert np.array_equal(pixels()[1][0], levels(4))


def test_read_literally_a_tiff_is_its_first_page_on_the_scale_of_16_bits(pixels):
    append_pages(pixels.folder / "cell.tif", levels(2).astype(np.uint16) * 16)
    found, (image,) = pixels(literal=True)
    assert found == Preprocessing(16)
    assert np.array_equal(image[..., 1], (levels(2)[..., 0] * (16 / 257)).round())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white"),
    [
        ("png", np.uint16, 0, 1023),
        ("png", np.uint16, 0, 65535),
        ("tif", np.uint16, 0, 4095),
        ("tif", np.uint16, 29000, 30500),
        ("tif", np.int16, -1024, 3071),
        ("tif", np.float32, 0, 1),
        ("tif", np.float32, -0.003, 0.02),
    ],
)
def test_deep_images_give_the_pixels_of_their_8_bit_originals_on_one_scale(
    pixels, channels, suffix, dtype, black, white
):
    originals = [levels(channels), levels(channels) // 8]
    for number, original in enumerate(originals):
        values = black + original.squeeze() / 255 * (white - black)
        write = imagecodecs.imwrite if suffix == "png" else tifffile.imwrite
        options = {"photometric": "rgb"} if (suffix, channels) == ("tif", 3) else {}
        write(pixels.folder / f"{number}.{suffix}", (values if white <= 1 else values.round()).astype(dtype), **options)
    assert np.array_equal(pixels()[1][..., :channels], originals)


def test_twelve_bits_of_colour_are_kept_in_jpeg_2000_and_ppm(pixels):
    values = (levels(3) * (4095 / 255)).round().astype(np.uint16)
    (pixels.folder / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, reversible=True))
    (pixels.folder / "b.ppm").write_bytes(b"P6 16 16 65535\n" + values.astype(">u2").tobytes())
    for name in ("c.jp2", "d.ppm"):
        Image.fromarray(levels(3)).save(pixels.folder / name)
    assert np.array_equal(pixels()[1], [levels(3)] * 4)


def test_deep_grey_mixes_with_deep_colour(pixels):
    tifffile.imwrite(pixels.folder / "colour.tif", levels(3).astype(np.int16) - 500, photometric="rgb")
    tifffile.imwrite(pixels.folder / "grey.tif", levels(1)[..., 0].astype(np.int16) - 500)
    assert np.array_equal(pixels()[1], [levels(3), levels(1).repeat(3, axis=2)])


def test_a_faint_channel_gets_a_range_of_its_own_and_a_hot_pixel_flattens_nothing(pixels):
    values = levels(2).astype(np.uint16) * [257, 1]
    append_pages(pixels.folder / "cell.tif", values.astype(np.uint16))
    assert np.array_equal(pixels()[1][0, ..., :2], levels(2))

    values = levels(1).astype(np.uint16) * 16
    values[0, 0] = 65535
    tifffile.imwrite(pixels.folder / "cell.tif", values[..., 0])
    assert pixels()[0].bit_depth == 12


@pytest.mark.parametrize(
    ("dtype", "gap", "is_tagged"), [("f4", -9999, False), ("f4", -3.4028235e38, False), ("u2", 65535, True)]
)
def test_where_a_map_has_no_data_it_is_black_and_the_rest_keeps_its_levels(pixels, dtype, gap, is_tagged):
    values = (levels(1)[..., 0] * (1 / 255 if dtype == "f4" else 4095 / 255)).astype(dtype)
    tifffile.imwrite(pixels.folder / "whole.tif", values)
    values[:8] = gap
    tifffile.imwrite(pixels.folder / "edge.tif", values, extratags=[(42113, "s", 0, str(gap))] if is_tagged else [])
    edge, whole = pixels()[1][..., 0]
    assert np.array_equal(whole, levels(1)[..., 0])
    assert np.array_equal(edge, np.vstack([np.zeros((8, 16)), whole[8:]]))


def test_one_glaring_image_does_not_flatten_the_others(pixels):
    for number in range(120):
        tifffile.imwrite(pixels.folder / f"{number:03}.tif", levels(1)[..., 0].astype("u2") * (1 if number else 257))
    assert np.array_equal(pixels()[1][1, ..., :1], levels(1))


def test_a_mask_in_some_tiles_is_no_channel_and_white_is_zero_is_obeyed(pixels):
    for name, alpha in (("edge", levels(1) // 128 * 255), ("whole", np.full((16, 16, 1), 255, np.uint8))):
        tifffile.imwrite(pixels.folder / f"{name}.tif", np.dstack([levels(3), alpha]), photometric="rgb")
    tifffile.imwrite(pixels.folder / "x.tif", ~(levels(1)[..., 0].astype("u2") * 257), photometric="miniswhite")
    assert np.array_equal(pixels()[1], [levels(3), levels(3), levels(1).repeat(3, axis=2)])


def test_a_picture_that_would_vanish_on_white_is_kept(pixels):
    white = np.full((16, 16, 4), 255, np.uint8)
    for name, parts in (
        ("clear", [levels(3), 0 * levels(1)]),
        ("ink", [white[..., :3], levels(1)]),
        ("white", [white]),
    ):
        Image.fromarray(np.dstack(parts)).save(pixels.folder / f"{name}.png")
    assert np.array_equal(pixels()[1], [levels(3), 255 - levels(1).repeat(3, axis=2), white[..., :3]])


def test_new_images_are_read_on_the_models_scale_or_refused(pixels):
    model = Preprocessing(16, bit_depth=12)
    tifffile.imwrite(pixels.folder / "new.tif", levels(1)[..., 0].astype(np.uint16) * 4)
    found, (image,) = pixels(model, trained=True)
    assert (found, image.max()) == (model, round(1020 / 4095 * 255))
    for factor, bits in ((257, 16), (1, 8)):
        tifffile.imwrite(pixels.folder / "new.tif", levels(1)[..., 0].astype(np.uint16) * factor)
        with pytest.raises(DataError, match=f"new.tif.*--data.bit_depth {bits}"):
            pixels(model, trained=True)
    append_pages(pixels.folder / "new.tif", levels(4))
    with pytest.raises(DataError, match="new.tif has 5 channels"):
        pixels(model, trained=True)


def test_images_that_cannot_share_their_channels_are_refused(pixels):
    for name, channels in (("a", 5), ("b", 5), ("odd", 2)):
        append_pages(pixels.folder / f"{name}.tif", levels(channels))
    with pytest.raises(DataError, match="odd.tif has 2 channels"):
        pixels()
    tifffile.imwrite(pixels.folder / "odd.tif", np.zeros((8, 8), np.uint8), append=True)
    with pytest.raises(DataError, match="odd.tif .*differ in size"):
        pixels()


def deep_domains(root, **brightest):
    for domain, value in brightest.items():
        for label, divisor in (("x", 1), ("y", 3), ("z", 200)):
            (root / domain / label).mkdir(parents=True)
            Image.fromarray(np.full((4, 4), value // divisor, np.uint16)).save(root / domain / label / "0.png")
    return lambda **options: FolderDomains(root, target="a", image_size=4, **options).spec["preprocessing"]


def test_the_scale_is_stored_for_the_model_and_a_given_one_must_hold_the_values(tmp_path):
    stored = deep_domains(tmp_path, a=4000, b=2000)
    assert stored()["bit_depth"] == 12
    assert stored(value_range=[100, 3000])["value_range"] == [[100, 3000]]
    with pytest.raises(DataError, match="a/x/0.png.*--data.bit_depth 12"):
        stored(bit_depth=11)


def test_a_domain_on_another_scale_is_refused_until_one_is_chosen(tmp_path):
    stored = deep_domains(tmp_path, a=60_000, b=1000)
    with pytest.raises(DataError, match="images of b .*--data.bit_depth"):
        stored()
    assert stored(bit_depth=16)["bit_depth"] == 16


@pytest.mark.parametrize(("whites", "is_refused"), [((255, 1), True), ((1, 1, 4095), True), ((255, 9, 1), False)])
def test_fractions_among_larger_values_are_refused_unless_they_may_be_dark_images(pixels, whites, is_refused):
    for number, white in enumerate(whites):
        tifffile.imwrite(pixels.folder / f"{number}.tif", (levels(1)[..., 0] / 256 * white).astype(np.float32))
    if is_refused:
        with pytest.raises(DataError, match=f"{whites.index(1)}.tif.*--data.value_range"):
            pixels()
    else:
        assert pixels()[1].max((1, 2, 3)).tolist() == [255, 9, 1]


def test_a_datasets_channels_and_bits_are_kept():
    deep = (levels(5) * (4095 / 255)).round().astype(np.uint16)
    cache = TorchFewShot([(deep, label) for label in range(8)], image_size=16).cache
    assert np.array_equal(cache[np.array([0])][0].permute(1, 2, 0), levels(5))
