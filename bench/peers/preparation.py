"""Installing the peers and exporting every model, each step only if it has not been done."""

import json
import os
import subprocess
import sys
import tarfile
import warnings
from pathlib import Path

HERE = Path(__file__).parent
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PICTURE_MODEL = "microsoft/resnet-50"
PACKAGES = ("nncf", "onnxruntime", "openvino", "optimum-onnx", "torch", "transformers")
FEATURES = 16


def set_environment(threads: int) -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
    os.environ.update(RAYON_NUM_THREADS=str(threads), TRANSFORMERS_VERBOSITY="error")


def peers_python(work: Path) -> Path:
    return work / "venv/bin/python"


def install_peers(work: Path) -> dict[str, str]:
    """Returns their versions."""
    pip = [peers_python(work), "-m", "pip"]
    _make(work / "venv", [sys.executable, "-m", "venv", work / "venv"])
    _make(work / "venv/bin/optimum-cli", [*pip, "install", "-r", HERE / "requirements.txt"])
    listed = subprocess.check_output([*pip, "list", "--format", "json"])
    return {p["name"]: p["version"] for p in json.loads(listed) if p["name"] in PACKAGES}


def prepare_text(work: Path, name: str, model: str | Path, train: Path) -> None:
    """Every int8 form that needs rows gets them from `train`."""
    command = [peers_python(work), HERE / "convert_text.py", model, train, work / name]
    _make(work / name / "pytorch/tokenizer.json", command)
    _export(work, name, model, train)


def prepare_pictures(work: Path, archive: Path) -> Path:
    """Returns the folder of the photos."""
    photos, forms = work / "photos", work / "resnet-50"
    if not photos.exists():
        with tarfile.open(archive) as opened:
            opened.extractall(photos, filter="data")
    script = HERE / "convert_pictures.py"
    _make(forms / "nncf.xml", [peers_python(work), script, PICTURE_MODEL, photos / "train", forms])
    _export(work, "resnet-50", PICTURE_MODEL, photos / "train")
    return photos


def prepare_numbers(work: Path) -> None:
    if (work / "mlp.onnx").exists():
        return
    import torch
    from torch import nn

    from edgeuq.export import export

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    layers = [nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.2)]
    mlp = nn.Sequential(*layers, nn.Linear(64, 3)).eval()
    torch.save(mlp, work / "mlp.pt")
    export(mlp, work / "mlp.edgeuq", force=True)
    torch.onnx.export(
        mlp,
        (torch.zeros(2, FEATURES),),
        work / "mlp.onnx",
        input_names=["x"],
        dynamic_shapes=[{0: "rows"}],
        verbose=False,
    )


def with_limit(work: Path, rows) -> Path:
    """The untrained model, calibrated on labels that are drawn from its own logits."""
    import numpy as np

    import edgeuq
    from edgeuq.calibration import calibrate

    if not (copy := work / "mlp-deciding.edgeuq").exists():
        logits = edgeuq.load(work / "mlp.edgeuq").score(rows).samples[:, 0]
        labels = (40 * logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(1)
        calibrate((rows, labels), work / "mlp.edgeuq", output=copy, max_error=0.1)
    return copy


def _export(work: Path, name: str, model: str | Path, example: Path) -> None:
    export = [sys.executable, "-m", "edgeuq", "export", model, "-o"]
    full, reduced = work / f"{name}.edgeuq", work / f"{name}-int8.edgeuq"
    _make(full, [*export, full])
    _make(reduced, [*export, reduced, "--precision", "int8", "--example", example])


def _make(product: Path, command: list) -> None:
    if not product.exists():
        subprocess.run(command, check=True, stdout=sys.stderr)
