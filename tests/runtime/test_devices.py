"""Devices that are missing, broken or real. Real ONNX Runtime throughout."""

import os
import re
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.runtime.devices.discovery import PROVIDERS, Device, conflict_in, refuse_if_too_old
from tests.blobs import sentences
from tests.manual import ROOT

SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
# Prints how far a device is from the CPU, and the providers of its sessions.
PARITY = """
import sys, numpy as np, edgeuq
from tests.blobs import sentences
bundle, device = sys.argv[1:]
texts = sentences([2, 7, 7, 14])
models = [edgeuq.load(bundle, device=name) for name in ("cpu", device)]
cpu, other = (model.score(texts, method="mc", k=4).probabilities for model in models)
try:  # a software driver's attention is wrong from 32 tokens, which must not pass unnoticed
    long = [model.score(sentences([40] * 4), method="mc", k=4).probabilities for model in models]
    cpu, other = np.vstack([cpu, long[0]]), np.vstack([other, long[1]])
except edgeuq.DeviceError as error:
    assert device == "webgpu" and "at 64 tokens" in str(error), error
sessions = models[1]._engine.session.by_file.values()
print(np.abs(cpu - other).max(), *{each.runner.native.get_providers()[0] for each in sessions})
"""


def works(name):
    return any(each.name == name and each.problem is None for each in edgeuq.devices())


def run_python(*arguments, **environment):
    paths = [*environment.pop("first_path", ()), *sys.path]
    return subprocess.run(
        [os.path.realpath(sys.executable), *map(str, arguments)],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )


def assert_parity(done, device):
    assert done.returncode == 0, done.stderr
    difference, *providers = done.stdout.split()
    assert float(difference) < 1e-4
    assert providers == [PROVIDERS[device].name]


def test_devices_lists_the_cpu_and_a_remedy_for_the_rest(run_cli):
    lines = {line.split()[0]: line for line in run_cli("devices").stdout.splitlines()}
    assert "works (CPUExecutionProvider)" in lines["cpu"]
    assert all("works" in lines[name] or "--device cpu" in lines[name] for name in PROVIDERS)


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:-1", ""])
def test_an_unknown_device_lists_the_known_ones(mlp_bundle, name):
    with pytest.raises(EdgeuqError, match=r"Unknown device.*cpu, cuda"):
        edgeuq.load(mlp_bundle, device=name)


def test_cuda_without_its_wheel_says_how_to_install_it(mlp_bundle):
    if works("cuda"):
        pytest.skip("CUDA works here")
    with pytest.raises(EdgeuqError, match=r'pip install ".\[cuda\]"|nvidia-smi'):
        edgeuq.load(mlp_bundle, device="cuda")


@pytest.fixture(scope="module")
def gpu_wheel():
    """ONNX Runtime's GPU wheel, unpacked by `make test` where there is no GPU to use it."""
    folder = os.environ.get("EDGEUQ_GPU_WHEEL", "")
    if not Path(folder, "onnxruntime").is_dir() or shutil.which("nvidia-smi"):
        pytest.skip("needs EDGEUQ_GPU_WHEEL, on a machine with no GPU")
    return folder


def test_the_gpu_wheel_without_a_gpu_never_passes_for_cuda(mlp_bundle, gpu_wheel, tmp_path):
    (tmp_path / "rows.csv").write_text("1,2,3,4\n")
    score = ("-m", "edgeuq", "score", tmp_path / "rows.csv", "-b", mlp_bundle)
    asked = run_python(*score, "--device", "cuda", first_path=[gpu_wheel])
    assert (asked.returncode, asked.stdout, asked.stderr.count("\n")) == (1, "", 1)
    assert "did not load" in asked.stderr and "nvidia-smi" in asked.stderr
    assert "could not start" not in asked.stderr  # the loader or the driver says what is missing
    assert all(hint in asked.stderr for hint in ("driver 580", "cudnn]<1.27", "JetPack"))
    auto = run_python(*score, first_path=[gpu_wheel])
    assert auto.returncode == 0 and auto.stdout.startswith('{"row"')
    assert auto.stderr.startswith("Warning: Using the CPU")


def test_two_wheels_that_overwrite_each_other_are_found(tmp_path):
    def install(name, file):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/RECORD").write_text(f"{file},sha256=x,1\n")

    install("onnxruntime", "onnxruntime/__init__.py")
    install("onnxruntime_ep_webgpu", "onnxruntime_ep_webgpu/__init__.py")
    assert conflict_in(tmp_path) is None
    install("onnxruntime_gpu", "onnxruntime/__init__.py")
    repair = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install ".[cuda]"'
    assert repair in conflict_in(tmp_path)


def test_a_runtime_below_the_floor_of_the_extras_is_refused():
    project = (ROOT / "pyproject.toml").read_text()
    (minor,) = set(map(int, re.findall(r'"onnxruntime[^">]*>=1\.(\d+)', project)))
    for version in (f"1.{minor}.0", "1.100.0.dev20270101+cu130", "2.0"):
        refuse_if_too_old(version)
    for version in (f"1.{minor - 1}.1", "1.9.0"):
        with pytest.raises(EdgeuqError, match=rf"{version} is too old.*onnxruntime>=1\.{minor}"):
            refuse_if_too_old(version)


@pytest.mark.filterwarnings("ignore")
def test_cuda_is_asked_for_the_numbered_gpu_with_tf32_off():
    ((name, options),) = Device("cuda", 1, PROVIDERS["cuda"]).attach(None)
    assert (name, options) == ("CUDAExecutionProvider", {"use_tf32": "0", "device_id": "1"})
    assert Device("cuda", 0, PROVIDERS["cuda"], is_exact=False).attach(None)[0][1] == {
        "device_id": "0"
    }


@pytest.mark.filterwarnings("ignore")
def test_tensorrt_is_kept_from_tf32_too(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    Device("tensorrt", 0, PROVIDERS["tensorrt"], is_exact=False).attach(None)
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ
    Device("tensorrt", 0, PROVIDERS["tensorrt"]).attach(None)
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


def test_webgpu_agrees_with_the_cpu(text_bundle):
    pytest.importorskip("onnxruntime_ep_webgpu")
    software = {}
    if not works("webgpu"):
        if not (SWIFTSHADER.exists() and find_library("vulkan")):
            pytest.skip("needs a GPU, or libvulkan1 and the software driver of Debian's Chromium")
        software = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1", "VK_ICD_FILENAMES": SWIFTSHADER}
    assert_parity(run_python("-c", PARITY, text_bundle, "webgpu", **software), "webgpu")


@pytest.mark.parametrize("value", [None, "0"])
def test_telemetry_is_off_unless_the_user_has_chosen(value, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    # The import is blocked, so that a choice to send telemetry is never acted on.
    code = """
import os, sys, contextlib, edgeuq.runtime.devices.discovery as wheels
sys.modules["onnxruntime"] = None
with contextlib.suppress(Exception): wheels.onnxruntime()
print(os.environ["ORT_DISABLE_TELEMETRY"])"""
    chosen = {} if value is None else {"ORT_DISABLE_TELEMETRY": value}
    assert run_python("-c", code, **chosen).stdout.strip() == (value or "1")


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [1, None])
def test_a_gpu_agrees_with_the_cpu(text_bundle, gpu, budget):
    texts = sentences([1, 2, 7, 7, 20, 55])
    models = (edgeuq.load(text_bundle, device=d, max_batch_tokens=budget) for d in ("cpu", gpu))
    cpu, found = (model.score(texts, method="mc", k=50).probabilities for model in models)
    np.testing.assert_allclose(found, cpu, atol=1e-4)
