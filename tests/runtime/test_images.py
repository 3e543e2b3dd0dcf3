import dataclasses
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from edgeuq.errors import EdgeuqError, RowError
from edgeuq.modalities.image.pixels import ImageSettings, prepare_image
from edgeuq.modalities.image.values import image_rows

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
        image_rows([pixels])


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


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_shallow_camera_in_16_bits_is_right_or_refused(tmp_path, bits):
    grey = ImageSettings(size=(2, 3), scale=1.0, channels=1)
    deep = PIXELS[..., 2].astype("u2") << (bits - 8)
    for image in (deep, *(saved(Image.fromarray(deep), tmp_path / n) for n in ("a.png", "a.tif"))):
        with pytest.raises(EdgeuqError, match=r'fewer bits.*"bits" in --preprocess'):
            prepare_image(image, grey)
        found = prepare_image(image, dataclasses.replace(grey, bits=bits))
        np.testing.assert_array_equal(found[0], PIXELS[..., 2])
        dark = prepare_image(image, dataclasses.replace(grey, bits=16))
        np.testing.assert_array_equal(dark[0], deep >> 8)
    with pytest.raises(EdgeuqError, match="too much"):
        prepare_image(deep * 2, dataclasses.replace(grey, bits=bits))


def test_a_depth_that_the_file_states_is_used(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 2 1023\n" + np.full(6, 100, ">u2").tobytes())
    assert prepare_image(tmp_path / "a.pgm", RAW).max() == 25


def test_shallow_colour_in_16_bits_is_refused(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    def png(pixels):
        lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
        head = chunk(b"IHDR", struct.pack(">IIBBBBB", 3, 2, 16, 2, 0, 0, 0))
        body = chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + body)
        return tmp_path / "a.png"

    deep = PIXELS.astype("u2")
    np.testing.assert_array_equal(prepare_image(png(deep << 8), RAW), PIXELS.transpose(2, 0, 1))
    with pytest.raises(EdgeuqError, match="16-bit colour"):
        prepare_image(png(deep << 4), RAW)


@pytest.mark.parametrize("suffix", ["gif", "png", "tif", "webp"])
def test_further_frames_are_not_dropped(tmp_path, suffix):
    first, second = Image.fromarray(PIXELS), Image.fromarray(~PIXELS)
    path = saved(first, tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(EdgeuqError, match="several frames"):
        prepare_image(path, RAW)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "tif"])
def test_any_damage_to_a_photo_is_one_bad_row(tmp_path, suffix):
    if f".{suffix}" not in Image.registered_extensions():
        suffix = "png"  # AVIF came with Pillow 11.3
    exif, rng, refused = Image.Exif(), np.random.default_rng(0), 0
    exif.update(
        {ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "a", ExifTags.Base.XResolution: 7}
    )
    path = saved(Image.fromarray(PIXELS), tmp_path / f"a.{suffix}", exif=exif.tobytes())
    whole = np.fromfile(path, np.uint8)
    for _ in range(300):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(12, size=2)
        damaged.tofile(path)
        try:
            assert prepare_image(path, RAW).shape == (3, 2, 3)
        except RowError:
            refused += 1
    assert 0 < refused < 300
