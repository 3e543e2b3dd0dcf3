"""Runs in the peers' environment: writes Optimum's and OpenVINO's forms of a text model.

python convert_text.py MODEL TRAIN.csv FOLDER
"""

import csv
import platform
import random
import sys
from pathlib import Path

import nncf
import onnx
import openvino as ov
import optimum.onnxruntime.quantization
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import (
    AutoOptimizationConfig,
    AutoQuantizationConfig,
    ORTOptimizer,
    ORTQuantizer,
)
from processor import has_vnni
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def int8_settings():
    """Optimum's recipe for this processor. Without VNNI, only 7-bit weights cannot saturate."""
    if platform.machine() in ("aarch64", "arm64"):
        return AutoQuantizationConfig.arm64(is_static=False)
    if has_vnni():
        return AutoQuantizationConfig.avx512_vnni(is_static=False)
    # Its AVX2 recipe has unsigned weights, which multiply more slowly; this one runs there too.
    return AutoQuantizationConfig.avx512(is_static=False, reduce_range=True)


def optimum_forms(model, folder):
    main_export(model, folder / "plain", task="text-classification", do_validation=False)
    optimizer = ORTOptimizer.from_pretrained(folder / "plain")
    optimizer.optimize(AutoOptimizationConfig.O2(), folder / "o2", file_suffix="")
    # Quantising an optimised graph fails unless ONNX Runtime is told the type of its tensors.
    quantizer_class = optimum.onnxruntime.quantization.ONNXQuantizer
    quantizer_class.get_tensor_type = lambda *args, **kwargs: onnx.TensorProto.FLOAT
    for source, target in (("plain", "int8"), ("o2", "o2-int8")):
        quantizer = ORTQuantizer.from_pretrained(folder / source)
        quantizer.quantize(int8_settings(), folder / target, file_suffix="")


def openvino_forms(module, tokenizer, texts, folder):
    """From PyTorch, as Optimum Intel does it, which keeps attention as one operator."""

    def encode(text, form="np"):
        encoded = tokenizer(text, padding=True, truncation=True, return_tensors=form)
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    module.config.return_dict = False
    converted = ov.convert_model(module, example_input=encode(texts[:2], "pt"))
    for port, name in zip(converted.inputs, ("input_ids", "attention_mask"), strict=True):
        port.set_names({name})
    ov.save_model(converted, folder / "openvino/model.xml", compress_to_fp16=False)
    rows = nncf.Dataset(random.Random(0).sample(texts, 300), encode)  # NNCF's default number
    quantised = nncf.quantize(converted, rows, model_type=nncf.ModelType.TRANSFORMER)
    ov.save_model(quantised, folder / "nncf/model.xml", compress_to_fp16=False)


def main(model, train, folder):
    with train.open(encoding="utf-8", newline="") as stream:
        texts = [row["text"] for row in csv.DictReader(stream)]
    module = AutoModelForSequenceClassification.from_pretrained(model).eval()
    tokenizer = AutoTokenizer.from_pretrained(model)
    module.save_pretrained(folder / "pytorch")
    openvino_forms(module, tokenizer, texts, folder)
    optimum_forms(model, folder)
    for each in ("plain", "o2", "int8", "o2-int8", "openvino", "nncf", "pytorch"):
        tokenizer.save_pretrained(folder / each)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
