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
PINNED = ("-c", ROOT / "constraints.txt")
TEXTS = sentences(range(1, 41))


def run(*command, **options):
    caching = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # or each command compiles NumPy anew
    return subprocess.run(command, capture_output=True, text=True, env=caching, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    made = ("build", "demo", "*.egg-info", "*.edgeuq", "__pycache__", "node_modules")
    tracked = shutil.ignore_patterns(".*", *made)
    shutil.copytree(ROOT, folder / "source", ignore=tracked)
    build = ("wheel", "--no-deps", "--no-build-isolation")  # the git URL's test builds in isolation
    run(*PIP, *build, "-w", folder, folder / "source", check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_edgeuq_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"edgeuq"}
    files = (each for each in (ROOT / "edgeuq").rglob("*.*") if "__pycache__" not in each.parts)
    in_checkout = {each.relative_to(ROOT).as_posix() for each in files}
    assert {"edgeuq/py.typed", "edgeuq/bench/report.html.jinja"} <= in_checkout
    assert in_checkout <= set(names)


def install(folder, *arguments):
    """Into an environment in that folder, whose Python and `edgeuq` it gives."""
    if not (python := folder / "venv/bin/python").exists():
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv", check=True)
    done = run(*PIP, "--python", python, "install", "--no-compile", *PINNED, *arguments)
    assert done.returncode == 0, done.stderr
    return python, python.with_name("edgeuq")


def test_scoring_calibrating_and_benching_need_no_torch(wheel, text_bundle, copy_of, tmp_path):
    python, command = install(tmp_path, f"{wheel}[cpu]")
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
    results = run(command, "score", "rows.csv", cwd=tmp_path, check=True).stdout
    watched = run(command, "monitor", "--state", "state.json", cwd=tmp_path, input=results)
    assert "No alarm in 40 results" in watched.stderr
    extras = {
        "export": "export m.pt",
        "report": "report b.json -o r.html",
        "serve": "serve --port 0",
    }
    for extra, arguments in extras.items():
        assert f'pip install ".[{extra}]"' in run(command, *arguments.split(), cwd=tmp_path).stderr


@pytest.mark.slow
def test_a_git_url_gives_a_lean_install_and_a_full_one_exports(wheel, tmp_path):
    import torch

    from tests.models import mlp

    if not (ROOT / ".git").exists():
        pytest.skip("it needs the git history")
    url = f"git+file://localhost{ROOT}"  # an older pip needs the host
    python, command = install(tmp_path, f"edgeuq[cpu] @ {url}")
    assert "ModuleNotFoundError" in run(python, "-c", "import torch", cwd=tmp_path).stderr
    options = ("-b", ROOT / "tests/released/format-2/detector.edgeuq", "--max-miss", "fault=0.1")
    results = run(command, "score", *options, input="0,0,0,0\n3,2,0,0\n", cwd=tmp_path, check=True)
    predictions = [json.loads(line)["prediction"] for line in results.stdout.splitlines()]
    assert predictions == ["ok", "fault"]
    watched = run(command, "monitor", *options, input=results.stdout, cwd=tmp_path, check=True)
    assert "No alarm in 2 results" in watched.stderr

    torch.save(mlp().eval(), tmp_path / "model.pt")
    for source in ([f"edgeuq[cpu,export] @ {url}"], ["--force-reinstall", "--no-deps", wheel]):
        install(tmp_path, *source)
        run(command, "export", "model.pt", cwd=tmp_path, check=True)
        scored = run(
            command, "score", "--method", "mc", input="1,0,0,0\n", cwd=tmp_path, check=True
        )
        assert json.loads(scored.stdout)["mutual_information"] > 0
        shutil.rmtree(tmp_path / "model.edgeuq")


ARM = [f"manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "_2_17", "2014")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "platforms", "options"),
    [
        ("aarch64", ARM, PINNED),
        ("aarch64", ARM, ("--python-version=3.10",)),
        ("x86_64", ["macosx_13_0_x86_64"], ()),
    ],
    ids=["Raspberry Pi", "JetPack 6", "Intel Mac"],
)
def test_the_cpu_install_resolves_to_wheels(wheel, tmp_path, processor, platforms, options):
    there = ("--only-binary=:all:", *(f"--platform={each}" for each in platforms), *options)
    trial = ("--target", tmp_path / "there", "--dry-run", "--report=-")
    done = run(*PIP, "install", *there, *trial, f"{wheel}[cpu]")
    assert done.returncode == 0, done.stderr
    files = {
        each["metadata"]["name"]: each["download_info"]["url"]
        for each in json.loads(done.stdout)["install"]
    }
    assert all(processor in files[name] for name in ("onnxruntime", "numpy", "tokenizers"))
