"""Damaged, foreign and newer bundles."""

import json
import shutil

import pytest

import edgeuq
from edgeuq import EdgeuqError

IMAGE = {"kind": "image", "size": [2, 2]}


@pytest.fixture
def bundle(mlp_bundle, copy_of):
    return copy_of(mlp_bundle)


def edit(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def mc_graph(manifest):
    return manifest["heads"]["mc"]["graphs"][0]


def escape(manifest):
    manifest["files"]["../head.onnx"] = manifest["files"]["head.onnx"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda b: (b / "manifest.json").unlink(), "not a bundle"),
        (lambda b: (b / "head.onnx").unlink(), "head.onnx is missing"),
        (lambda b: truncate(b / "encoder.onnx"), "encoder.onnx has 100 bytes"),
        (lambda b: truncate(b / "manifest.json"), "Cannot read"),
        (lambda b: edit(b, lambda m: m.update(format_version=99, new=1)), "Upgrade edgeuq"),
        (
            lambda b: edit(b, lambda m: m.update(labels="abc")),
            "Expected `array`, got `str` - at `$.labels`",
        ),
        (lambda b: edit(b, escape), "leaves the bundle's folder"),
        (lambda b: edit(b, lambda m: m["encoders"][0]["views"].update(last="?")), "view 'last'"),
        (lambda b: edit(b, lambda m: mc_graph(m).update(per_token=True)), "impossible size"),
        (lambda b: edit(b, lambda m: mc_graph(m)["noise"][0].update(shape=[2**29])), "or shape"),
        (lambda b: edit(b, lambda m: m.update(preprocess=IMAGE)), "image size"),
        (lambda b: edit(b, lambda m: m.update(preprocess=IMAGE | {"resample": "x"})), "filter"),
    ],
)
def test_damage_is_named_in_one_line(bundle, run_cli, tmp_path, damage, message):
    (tmp_path / "out.csv").write_text("earlier")
    damage(bundle)
    done = run_cli("score", "-b", bundle, "-o", "out.csv", input="1,2,3,4\n")
    assert (done.exit_code, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_verify_finds_a_changed_byte(bundle, run_cli):
    assert "match their checksums" in run_cli("info", "--verify").stdout
    content = bytearray((bundle / "encoder.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    (bundle / "encoder.onnx").write_bytes(content)
    assert run_cli("info").exit_code == 0
    done = run_cli("info", "--verify")
    assert done.exit_code == 1 and "encoder.onnx does not match its checksum" in done.stderr


def test_weights_outside_the_folder_are_never_read(bundle):
    import onnx

    from edgeuq.bundle import open_bundle, seal

    manifest, path = open_bundle(bundle).manifest, bundle / "encoder.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    (bundle / "weights").rename(bundle.parent / "weights")
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../weights" if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    seal(bundle, manifest)
    with pytest.raises(EdgeuqError, match=r"cannot load encoder\.onnx"):
        edgeuq.load(bundle)


def test_the_bundle_is_found_by_flag_then_variable_then_folder(
    bundle, text_bundle, run_cli, monkeypatch
):
    assert run_cli("info").stdout.startswith("mlp.edgeuq")
    shutil.copytree(bundle, "other.edgeuq")
    assert "mlp.edgeuq, other.edgeuq" in run_cli("info").stderr
    monkeypatch.setenv("EDGEUQ_BUNDLE", str(text_bundle))
    assert run_cli("info").stdout.startswith("text.edgeuq")
    assert run_cli("info", "-b", "other.edgeuq").stdout.startswith("other.edgeuq")
