"""A bundle's pixels against its source's own pipeline, from the raw picture."""

import dataclasses

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from edgeuq import EdgeuqError
from edgeuq.bundle import open_bundle
from edgeuq.export.modalities import image as image_export
from tests.export.by_hand import exported, flat_classifier, logits, run_graph, save_graph

pytestmark = pytest.mark.filterwarnings("ignore")
CROPPING = {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}}
# Where torchvision 0.29 starts a crop of 16, on pictures 19 to 26 wide.
TORCHVISION_LEFTS = [2, 2, 2, 3, 4, 4, 4, 5]


def noise(height, width, channels=3):
    return np.random.default_rng(width).integers(256, size=(height, width, channels), dtype="B")


def optimum_folder(folder, side=16, **settings):
    text = f"""g (float[n, 3, {side}, {side}] pixel_values) => (float[n, 3] logits) {{
        flat = Flatten(pixel_values)  logits = MatMul(flat, w) }}"""
    save_graph(folder / "model.onnx", text, w=(3 * side * side, 3))
    transformers.BitConfig(num_labels=3).save_pretrained(folder)
    processor = transformers.BitImageProcessorPil(**CROPPING | settings)
    processor.save_pretrained(folder)
    return processor


def awkward_files(folder):
    files = [folder / f"{width}.png" for width in range(19, 27)]
    for file in files:
        Image.fromarray(noise(19, int(file.stem))).save(file)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(noise(30, 41)).save(folder / "turned.jpg", exif=exif)
    Image.fromarray(noise(30, 41, 4)).save(folder / "clear.png")
    return [*files, folder / "turned.jpg", folder / "clear.png"]


def own_logits(folder, processor, files, **changes):
    pixels = processor([load_image(str(f)) for f in files], return_tensors="np", **changes)
    return run_graph(folder / "model.onnx", pixels["pixel_values"])


def test_a_transformers_source_crops_and_treats_transparency_as_its_pipeline(tmp_path):
    processor, files = optimum_folder(tmp_path), awkward_files(tmp_path)
    result, model = exported(tmp_path, tmp_path)
    np.testing.assert_allclose(
        logits(model, files), own_logits(tmp_path, processor, files), atol=1e-4
    )
    assert not any("preprocess" in line for line in result.assumed)
    made_up = open_bundle(result.path).manifest.checks["raw_rows"]
    sizes = [np.full((height, 30, 3), 9, np.uint8) for height in (30, 40)]
    for example in (files, sizes, list(map(Image.fromarray, sizes)), [Image.fromarray(sizes[0])]):
        result = exported(tmp_path, tmp_path, example=example)[0]
        assert open_bundle(result.path).manifest.checks["raw_rows"] == made_up + len(example)


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"mean": 0.1}, {"image_mean": [0.1] * 3}),
        ({"resize": 23, "resample": "box"}, {"size": {"shortest_edge": 23}, "resample": Image.BOX}),
        ({"size": 16}, {"size": {"height": 16, "width": 16}}),
    ],
)
def test_the_users_keys_change_the_sources_own_settings(keys, changes, tmp_path):
    processor, files = optimum_folder(tmp_path), awkward_files(tmp_path)
    result, model = exported(tmp_path, tmp_path, preprocess=keys)
    expected = own_logits(tmp_path, processor, files, **changes)
    np.testing.assert_allclose(logits(model, files), expected, atol=1e-4)
    assert open_bundle(result.path).manifest.checks["raw_rows"] > 15


@pytest.mark.parametrize(
    ("wrong", "step"),
    [
        ({"crop_rounding": "nearest"}, "centre crop"),
        ({"resample": "bilinear"}, "resizing"),
        ({"std": (0.25,)}, "scaling of pixels"),
        ({"transparency": "white"}, "treatment of transparency"),
        ({"upright": False}, "turning upright"),
    ],
)
def test_a_wrong_setting_stops_the_export_and_is_named(wrong, step, tmp_path, monkeypatch):
    optimum_folder(tmp_path)
    plan = image_export._in_its_layout
    monkeypatch.setattr(
        image_export,
        "_in_its_layout",
        lambda model, s: plan(model, dataclasses.replace(s, **wrong)),
    )
    with pytest.raises(EdgeuqError, match=f"no bundle was written: its {step} differs .*Bit"):
        exported(tmp_path, tmp_path)
    assert not (tmp_path / "m.edgeuq").exists()


def test_a_model_of_ones_own_is_cropped_as_torchvision_crops(tmp_path):
    path = flat_classifier(tmp_path / "m.onnx", (3, 16, 16))
    model = exported(path, tmp_path, preprocess={"resize": 19, "size": 16})[1]
    pictures = [noise(19, width) for width in range(19, 27)]
    crops = [p[2:18, left : left + 16] for p, left in zip(pictures, TORCHVISION_LEFTS, strict=True)]
    expected = run_graph(path, np.float32(crops).transpose(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(logits(model, pictures), expected, atol=1e-5)


def test_what_is_assumed_of_pictures_is_in_the_summary_and_in_info(tmp_path, run_cli):
    flat_classifier(tmp_path / "m.onnx", (3, 16, 16))
    (tmp_path / "p.json").write_text('{"size": 16}')
    for command in (["export", "m.onnx", "--preprocess", "p.json"], ["info", "m.edgeuq"]):
        printed = " ".join(run_cli(*command).stdout.split())
        assert 'go in as 0 to 1, with no mean or std; change that with "scale", "mean"' in printed
        assert (
            'white lies under a transparent pixel; change that with "transparency" in --pre'
            in printed
        )
        assert "numbered in the order of the outputs; change that with --labels" in printed


@pytest.mark.parametrize(("choice", "level"), [("white", 255), ("black", 0), ("ignore", 90)])
def test_keys_that_are_given_are_followed_and_not_assumed(choice, level, tmp_path):
    path = flat_classifier(tmp_path / "m.onnx", (3, 4, 4))
    keys = {"size": 4, "resize": [4, 4], "resample": "box", "std": 1, "upright": True}
    options = {"labels": "a,b,c", "output_kind": "logits"}
    result, model = exported(path, tmp_path, preprocess=keys | {"transparency": choice}, **options)
    expected = run_graph(path, np.full((1, 3, 4, 4), level / 255, np.float32))
    np.testing.assert_allclose(
        logits(model, Image.new("RGBA", (4, 4), (90, 90, 90, 0))), expected, atol=1e-5
    )
    assert result.assumed == ()
