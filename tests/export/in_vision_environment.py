"""timm and torchvision, which need a newer PyTorch than other tests. Run by `make test-vision`."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.bundle import open_bundle
from edgeuq.export.modalities.image_processors import read_transform
from edgeuq.export.sources import load_source
from edgeuq.modalities.image.pixels import ImageSettings, prepare_image
from tests.models import quiet_export

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    paths = []
    for shape in [(256, 341, 3), (333, 259, 3), (90, 71, 3), (240, 243, 4)]:
        patches = Image.fromarray(rng.integers(256, size=(9, 9, shape[2]), dtype=np.uint8))
        paths.append(tmp_path / f"{shape[0]}.png")
        patches.resize(shape[1::-1], Image.Resampling.NEAREST).save(paths[-1])
    return paths


def assert_equals_its_pipeline(source, model, transform, pictures, /, **options):
    result = quiet_export(source, pictures[0].parent / "m.edgeuq", **options)
    with torch.no_grad():
        batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in pictures])
        expected = model.eval()(batch).numpy()
    scores = edgeuq.load(result.path, device="cpu").score(pictures)
    np.testing.assert_allclose(scores.samples[:, 0], expected, atol=2e-4 * np.abs(expected).max())
    assert open_bundle(result.path).manifest.checks["raw_rows"] > 15
    return result, scores.labels


def timm_transform(model, **changes):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model) | changes)


def test_a_timm_hub_id(pictures):
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    result, labels = assert_equals_its_pipeline(
        "timm/resnet18.a1_in1k", model, timm_transform(model), pictures
    )
    assert labels[1].startswith("goldfish") and any("imagenet-1k" in a for a in result.assumed)


def test_a_timm_folder_with_its_labels_and_the_users_keys(pictures, tmp_path):
    model = timm.create_model(
        "test_vit", num_classes=3, pretrained_cfg_overlay={"crop_mode": "squash"}
    )
    timm.models._hub.save_for_hf(
        model,
        tmp_path / "vit",
        model_config={"label_names": ["c", "a", "b"]},
        safe_serialization=True,
    )
    transform = timm_transform(model, mean=(0.1, 0.2, 0.3))
    options = {"preprocess": {"mean": [0.1, 0.2, 0.3]}}
    labels = assert_equals_its_pipeline(tmp_path / "vit", model, transform, pictures, **options)[1]
    assert labels == ("c", "a", "b")


def test_timm_weights_and_whole_models(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "weights.pt")
    torch.save(model, tmp_path / "whole.pt")
    batch = torch.rand(2, 3, 64, 64)
    by_factory = load_source(tmp_path / "weights.pt", model="timm:create_model('test_resnet')")
    for source in (by_factory, load_source(tmp_path / "whole.pt"), load_source(model)):
        torch.testing.assert_close(source.module(batch), model(batch))
        assert repr(source.transform.steps) == repr(timm_transform(model))
        assert "timm's test_resnet" in source.transform.guess.what


def test_what_timm_does_beyond_a_resize_and_a_crop_is_refused_by_name(tmp_path):
    with pytest.raises(EdgeuqError, match="CenterCropOrPad"):
        read_transform(timm.data.create_transform(32, crop_mode="border"))
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet", num_classes=0), tmp_path, safe_serialization=True
    )
    with pytest.raises(EdgeuqError, match="bare encoder"):
        load_source(tmp_path)


def test_published_torchvision_weights(pictures, tmp_path, monkeypatch):
    """Random weights lie where torchvision keeps its download."""
    weights, model = (
        torchvision.models.SqueezeNet1_1_Weights.DEFAULT,
        torchvision.models.squeezenet1_1(),
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(model.state_dict(), file)
    result, labels = assert_equals_its_pipeline(
        "torchvision:squeezenet1_1", model, weights.transforms(), pictures
    )
    assert labels[1] == "goldfish" and result.sampled == ("classifier.0",)
    assert load_source(file, model="torchvision.models:squeezenet1_1").labels.names[1] == "goldfish"
    for name, message in [("resnet19", "such as .*resnet18"), ("resnet50.V3", "IMAGENET1K_V2")]:
        with pytest.raises(EdgeuqError, match=message):
            load_source(f"torchvision:{name}")


def test_a_fine_tuned_torchvision_checkpoint(pictures, tmp_path):
    model = torchvision.models.resnet18(num_classes=3)
    saved = {"model": model.state_dict(), "class_to_idx": {"1": 0, "10": 1, "2": 2}}
    torch.save(saved, tmp_path / "best.pt")
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    result, labels = assert_equals_its_pipeline(
        tmp_path / "best.pt", model, transform, pictures, model="torchvision.models:resnet18"
    )
    assert labels == ("1", "10", "2") and any("ResNet18_Weights" in a for a in result.assumed)


@pytest.mark.parametrize(
    ("name", "size"),
    [("efficientnet_b1", 240), ("mobilenet_v3_small", 224), ("convnext_tiny", 224)],
)
def test_a_whole_torchvision_model_loads_safely_with_its_own_preset(name, size, tmp_path):
    torch.save(torchvision.models.get_model(name, num_classes=2), tmp_path / "whole.pt")
    transform = load_source(tmp_path / "whole.pt").transform
    assert name in transform.guess.what.lower() and transform.steps.crop_size == [size]


def test_resizing_and_cropping_equal_torchvisions_at_random_sizes():
    rng = np.random.default_rng(0)
    for height, width, resize, size in rng.integers(8, 60, (200, 4)).tolist():
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        expected = transforms.CenterCrop(size)(transforms.Resize(resize)(image))
        settings = ImageSettings(
            size=(size, size), resize_shortest=resize, scale=1.0, crop_rounding="nearest"
        )
        np.testing.assert_array_equal(prepare_image(image, settings).transpose(1, 2, 0), expected)
