"""Runs in the peers' environment: writes Optimum's forms of a model into a folder."""

import platform
import sys
from pathlib import Path

import onnx
import optimum.onnxruntime.quantization
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import (
    AutoOptimizationConfig,
    AutoQuantizationConfig,
    ORTOptimizer,
    ORTQuantizer,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def int8_settings():
    """Optimum's recipe for this processor. Without VNNI, only 7-bit weights cannot saturate."""
    if platform.machine() in ("aarch64", "arm64"):
        return AutoQuantizationConfig.arm64(is_static=False)
    if "avx512_vnni" in Path("/proc/cpuinfo").read_text():
        return AutoQuantizationConfig.avx512_vnni(is_static=False)
    # Its AVX2 recipe has unsigned weights, which multiply more slowly; this one runs there too.
    return AutoQuantizationConfig.avx512(is_static=False, reduce_range=True)


def main(model, folder):
    main_export(model, folder / "plain", task="text-classification", do_validation=False)
    optimizer = ORTOptimizer.from_pretrained(folder / "plain")
    optimizer.optimize(AutoOptimizationConfig.O2(), folder / "o2", file_suffix="")
    # Quantising an optimised graph fails unless ONNX Runtime is told the type of its tensors.
    quantizer_class = optimum.onnxruntime.quantization.ONNXQuantizer
    quantizer_class.get_tensor_type = lambda *args, **kwargs: onnx.TensorProto.FLOAT
    for source, target in (("plain", "int8"), ("o2", "o2-int8")):
        quantizer = ORTQuantizer.from_pretrained(folder / source)
        quantizer.quantize(int8_settings(), folder / target, file_suffix="")
    AutoModelForSequenceClassification.from_pretrained(model).save_pretrained(folder / "pytorch")
    for each in ("plain", "o2", "int8", "o2-int8", "pytorch"):
        AutoTokenizer.from_pretrained(model).save_pretrained(folder / each)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
