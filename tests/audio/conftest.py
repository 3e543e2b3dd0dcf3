import pytest


@pytest.fixture(scope="session")
def listener_bundle(export_once):
    """`sounds.trained_listener`: 0.25 s at 8 kHz, to the classes high, low and middle."""

    def arguments():
        from tests.audio.sounds import PITCHES, trained_listener

        preprocess = {"sample_rate": 8000, "seconds": 0.25}
        return {"source": trained_listener(), "preprocess": preprocess, "labels": list(PITCHES)}

    return export_once("listener", arguments)


@pytest.fixture(scope="session")
def meter_bundle(export_once, tmp_path_factory):
    """`sounds.level_meter`, for clips of any length up to 1 s at 8 kHz."""

    def arguments():
        from tests.audio.sounds import level_meter

        source = level_meter(tmp_path_factory.mktemp("meter") / "meter.onnx")
        return {"source": source, "preprocess": {"sample_rate": 8000, "seconds": 1, "pad": False}}

    return export_once("meter", arguments)
