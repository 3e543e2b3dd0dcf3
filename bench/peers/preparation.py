"""Installing the peers and exporting every model, each step only if it has not been done."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

HERE = Path(__file__).parent
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PACKAGES = ("onnxruntime", "openvino", "optimum-onnx", "torch", "transformers")
FEATURES = 16


def peers_python(work: Path) -> Path:
    return work / "venv/bin/python"


def prepare(work: Path, data: Path) -> dict[str, str]:
    """Returns the peers' versions."""
    python, edgeuq = peers_python(work), [sys.executable, "-m", "edgeuq"]
    export, int8 = [*edgeuq, "export", MODEL, "-o"], work / "sst2-int8.edgeuq"
    train, validation = (data / "sst2" / name for name in ("train.csv", "validation.csv"))
    exits = ["fit", "exits", train, "--holdout", validation, "--agreement", "0.98", "-b", int8]
    steps = {
        "venv": [sys.executable, "-m", "venv", work / "venv"],
        "venv/bin/optimum-cli": [python, "-m", "pip", "install", "-r", HERE / "requirements.txt"],
        "optimum/pytorch/tokenizer.json": [python, HERE / "convert.py", MODEL, work / "optimum"],
        "sst2.edgeuq": [*export, work / "sst2.edgeuq"],
        "sst2-int8.edgeuq": [*export, int8, "--precision", "int8"],
        "sst2-int8-exits.edgeuq": [*edgeuq, *exits, "-o", work / "sst2-int8-exits.edgeuq"],
    }
    for product, command in steps.items():
        if not (work / product).exists():
            subprocess.run(command, check=True, stdout=sys.stderr)
    if not (work / "matmul.onnx").exists():
        _small_models(work)
    listed = subprocess.check_output([python, "-m", "pip", "list", "--format", "json"])
    return {p["name"]: p["version"] for p in json.loads(listed) if p["name"] in PACKAGES}


def _small_models(work: Path) -> None:
    import torch
    from torch import nn

    from edgeuq.export import export

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    layers = [nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.2)]
    mlp = nn.Sequential(*layers, nn.Linear(64, 3)).eval()
    torch.save(mlp, work / "mlp.pt")
    export(mlp, work / "mlp.edgeuq", force=True)
    square = nn.Linear(2048, 2048, bias=False).eval()
    for name, model, width in (("mlp", mlp, FEATURES), ("matmul", square, 2048)):
        torch.onnx.export(
            model,
            (torch.zeros(2, width),),
            work / f"{name}.onnx",
            input_names=["x"],
            dynamic_shapes=[{0: "rows"}],
            verbose=False,
        )
