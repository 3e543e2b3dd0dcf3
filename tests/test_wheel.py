"""The wheel, installed with its `cpu` extra and nothing else, as on a device."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from tests.blobs import sentences

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
TEXTS = sentences(range(1, 41))


def run(*command, **options):
    caching = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # or each command compiles NumPy anew
    return subprocess.run(command, capture_output=True, text=True, env=caching, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    tracked = shutil.ignore_patterns(".*", "build", "demo", "*.egg-info", "*.edgeuq", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=tracked)
    run(*PIP, "wheel", "--no-deps", "-w", folder, folder / "source", check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_edgeuq_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"edgeuq"}
    assert {"edgeuq/py.typed", "edgeuq/bench/presentation/report.html.jinja"} <= set(names)


def test_scoring_calibrating_and_benching_need_no_torch(wheel, text_bundle, copy_of, tmp_path):
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/edgeuq"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", check=True)
    pinned = ("--no-compile", "-c", ROOT / "constraints.txt")
    run(*PIP, "--python", python, "install", *pinned, f"{wheel}[cpu]", check=True)
    for absent in ("torch", "transformers", "onnx", "scipy"):
        assert "ModuleNotFoundError" in run(python, "-c", f"import {absent}", cwd=tmp_path).stderr

    copy_of(text_bundle)
    expected = edgeuq.load(text_bundle).score(TEXTS, method="mc")
    lines = [f"{text},{row % 3}" for row, text in enumerate(TEXTS)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *lines]))
    scored = run(command, "score", "rows.csv", "--method", "mc", cwd=tmp_path, check=True)
    found = [json.loads(line)["confidence"] for line in scored.stdout.splitlines()]
    np.testing.assert_allclose(found, expected.confidence, atol=1e-5)
    for arguments in ("calibrate rows.csv", "fit novelty rows.csv", "bench rows.csv -o b.json"):
        done = run(command, *arguments.split(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert "CPUExecutionProvider" in (tmp_path / "b.json").read_text()
    for arguments, extra in (("export model.pt", "export"), ("report b.json -o r.html", "report")):
        assert f'pip install ".[{extra}]"' in run(command, *arguments.split(), cwd=tmp_path).stderr


@pytest.mark.slow
def test_the_cpu_install_resolves_to_aarch64_wheels(wheel, tmp_path):
    platforms = [
        f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "_2_17", "2014")
    ]
    arm = ("--only-binary=:all:", *platforms, "--target", tmp_path / "arm", "--dry-run")
    done = run(*PIP, "install", *arm, "-c", ROOT / "constraints.txt", "--report=-", f"{wheel}[cpu]")
    assert done.returncode == 0, done.stderr
    files = {
        each["metadata"]["name"]: each["download_info"]["url"]
        for each in json.loads(done.stdout)["install"]
    }
    assert all("aarch64" in files[name] for name in ("onnxruntime", "numpy", "tokenizers"))
