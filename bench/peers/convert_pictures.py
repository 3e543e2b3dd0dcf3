"""Runs in the peers' environment: writes ONNX Runtime's and OpenVINO's forms of ResNet-50.

python convert_pictures.py MODEL PHOTOS FOLDER
"""

import sys
from pathlib import Path

import nncf
import openvino as ov
from contenders import pixels
from onnxruntime import quantization
from optimum.exporters.onnx import main_export
from processor import has_vnni


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        batch = next(self._batches, None)
        return None if batch is None else {"pixel_values": batch}


def main(model, photos, folder):
    batches = [pixels([path]) for path in sorted(photos.rglob("*.jpg"))]
    main_export(model, folder, task="image-classification", do_validation=False)
    quantization.quant_pre_process(
        folder / "model.onnx", folder / "folded.onnx", skip_symbolic_shape=True
    )
    # Unsigned activations and signed weights are its fastest form on x86. Moving averages keep
    # more labels than the default of the extremes.
    quantization.quantize_static(
        folder / "folded.onnx",
        folder / "int8.onnx",
        Feeds(batches),
        per_channel=True,
        reduce_range=not has_vnni(),
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"CalibMovingAverage": True},
    )
    # OpenVINO is fastest with a fixed shape.
    converted = ov.convert_model(folder / "model.onnx", input=list(batches[0].shape))
    ov.save_model(converted, folder / "openvino.xml", compress_to_fp16=False)
    quantised = nncf.quantize(converted, nncf.Dataset(batches), subset_size=len(batches))
    ov.save_model(quantised, folder / "nncf.xml", compress_to_fp16=False)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
