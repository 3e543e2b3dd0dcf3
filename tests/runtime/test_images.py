import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from edgeuq.errors import EdgeuqError
from edgeuq.modalities.image.pixels import ImageSettings, prepare_image

RAW = ImageSettings(size=(2, 3), scale=1.0)
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14


def saved(image, path, **options):
    image.save(path, **options)
    return path


def test_every_form_is_scaled_and_normalised(tmp_path):
    settings = ImageSettings(size=(2, 3), mean=(0.1, 0.2, 0.3), std=(0.5,))
    path = saved(Image.fromarray(PIXELS), tmp_path / "a.png")
    expected = ((PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(2, 0, 1).astype(np.float32)
    for image in (path, str(path), Image.fromarray(PIXELS), PIXELS, PIXELS.astype("u2") * 257):
        np.testing.assert_allclose(prepare_image(image, settings), expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("resize", [{"resize_shortest": 4}, {"resize_to": (4, 7)}])
def test_centre_is_cropped(resize):
    pixels = np.arange(28, dtype=np.uint8).reshape(4, 7)
    settings = ImageSettings(size=(2, 2), channels=1, scale=1.0, **resize)
    assert prepare_image(pixels, settings).tolist() == [[[9, 10], [16, 17]]]


def test_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    path = saved(Image.fromarray(np.rot90(PIXELS)), tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(prepare_image(path, RAW), PIXELS.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("mode", "stored", "suffix", "colour"),
    [
        ("1", 1, "png", [255, 255, 255]),
        ("L", 90, "png", [90, 90, 90]),
        ("P", (10, 20, 30), "gif", [10, 20, 30]),
        ("LA", (90, 0), "png", [255, 255, 255]),
        ("RGBA", (0, 0, 255, 51), "png", [204, 204, 255]),
        ("CMYK", (255, 0, 0, 0), "tiff", [0, 255, 255]),
        ("I;16", 90 * 257, "png", [90, 90, 90]),
        ("I;16", 90 * 257, "pgm", [90, 90, 90]),
    ],
)
def test_colour_modes(mode, stored, suffix, colour, tmp_path):
    path = saved(Image.new(mode, (5, 4), stored), tmp_path / f"a.{suffix}")
    assert prepare_image(path, RAW)[:, 0, 0].tolist() == colour


def test_transparent_palette_entry_is_white(tmp_path):
    path = saved(Image.new("P", (5, 4), (10, 20, 30)), tmp_path / "a.png", transparency=0)
    assert (prepare_image(path, RAW) == 255).all()


def test_unreadable_files_are_named(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40), dtype=np.uint8))
    cut = saved(noise, tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:600])
    (tmp_path / "text.png").write_text("not an image")
    saved(Image.new("F", (2, 2), 0.5), tmp_path / "float.tiff")
    for name in ("cut.jpg", "text.png", "float.tiff", "absent.png"):
        with pytest.raises(EdgeuqError, match=name):
            prepare_image(tmp_path / name, RAW)


@pytest.mark.parametrize("side", [9_000, 50_000])
def test_huge_image_is_refused_from_its_header(side, tmp_path):
    path = saved(Image.new("L", (1, 1)), tmp_path / "huge.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(EdgeuqError, match=r"huge\.png has more than 80,000,000 pixels"):
        prepare_image(path, RAW)


def test_thin_image_is_not_blown_up():
    settings = ImageSettings(size=(224, 224), resize_shortest=256)
    with pytest.raises(EdgeuqError, match="long and thin"):
        prepare_image(np.zeros((1, 50_000), np.uint8), settings)


@pytest.mark.parametrize("pixels", [PIXELS / 255, np.zeros((3, 8, 8), np.uint8), PIXELS[None]])
def test_arrays_that_are_not_raw_pixels_are_refused(pixels):
    with pytest.raises(EdgeuqError, match="must be uint8 or uint16"):
        prepare_image(pixels, RAW)


@pytest.mark.parametrize(
    ("rounding", "starts"),
    [
        # For margins from -5 to 10, as Transformers 5.27 and torchvision 0.29 give them.
        ({}, [-3, -2, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5]),
        ({"crop_rounding": "nearest"}, [-2, -2, -1, -1, 0, 0, 0, 1, 2, 2, 2, 3, 4, 4, 4, 5]),
    ],
)
def test_where_a_centre_crop_starts(rounding, starts):
    for width, start in zip(range(11, 27), starts, strict=True):
        row = np.arange(1, width + 1, dtype=np.uint8)[None]
        settings = ImageSettings(
            size=(1, 16), resize_to=(1, width), channels=1, scale=1.0, **rounding
        )
        expected = [at + 1 if 0 <= at < width else 0 for at in range(start, start + 16)]
        assert prepare_image(row, settings).ravel().tolist() == expected


def test_a_photo_may_be_left_as_it_is_stored(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    path = saved(Image.fromarray(PIXELS), tmp_path / "a.png", exif=exif)
    settings = ImageSettings(size=(2, 3), scale=1.0, upright=False, channels_last=True)
    np.testing.assert_array_equal(prepare_image(path, settings), PIXELS)
