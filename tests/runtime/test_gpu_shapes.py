"""What a GPU is given. The CPU's provider stands in for it, through the same binding."""

import dataclasses
import functools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeuq
from edgeuq.bundle import open_bundle
from edgeuq.runtime.devices import discovery, tensorrt
from edgeuq.runtime.devices.discovery import PROVIDERS, Device, onnxruntime
from edgeuq.runtime.devices.onnx_runner import OnnxRunner
from edgeuq.runtime.devices.session import Session, download
from edgeuq.runtime.engine import Engine
from edgeuq.uncertainty.samplers import Sampling
from tests.blobs import blobs, sentences
from tests.stored_bundles import NUMBERS, TEXT, retrained

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


@pytest.fixture
def shapes(monkeypatch):
    """Adds the device `gpu`, and collects each graph's inputs' shapes in its every run there."""
    monkeypatch.setitem(PROVIDERS, "gpu", PROVIDERS["cpu"])
    seen, run = [], Session.run

    def watched(session, feed, *more, **named):
        if session.device.kind != "cpu":
            seen.append((session._name, {name: download(feed[name]).shape for name in feed}))
        return run(session, feed, *more, **named)

    monkeypatch.setattr(Session, "run", watched)
    return seen


@pytest.mark.parametrize("early_exit", [False, True])
def test_any_texts_come_in_a_few_shapes_and_score_as_on_the_cpu(shapes, early_exit):
    cpu, gpu = (edgeuq.load(TEXT, device=name, early_exit=early_exit) for name in ("cpu", "gpu"))
    shapes.clear()
    rng = np.random.default_rng(0)
    for count in (1, 1, 2, 3, 5, 7, 11, 12, 29, 300):
        texts = sentences(rng.integers(0, rng.choice([9, 28, 80]), count), count)
        expected, found = (model.score(texts, method="mc", k=3) for model in (cpu, gpu))
        np.testing.assert_allclose(found.samples, expected.samples, atol=1e-4)
    assert not early_exit or len(set(found.exit)) > 1
    fed = [shape for _, feed in shapes for shape in feed.values()]
    tokens = {feed["input_ids"][1] for _, feed in shapes if "input_ids" in feed}
    assert tokens == {16, 32, 64} and {shape[0] for shape in fed} <= {2**n for n in range(9)}


@pytest.mark.parametrize("bundle", [TEXT, NUMBERS])
def test_filled_batches_are_encoded_and_counted_once(shapes, bundle):
    rows = sentences([3, 9, 1, 20, 4]) if bundle is TEXT else blobs(5)[0]
    cpu, gpu = (edgeuq.load(bundle, device=name) for name in ("cpu", "gpu"))
    expected = cpu.score(rows, method="ensemble").samples
    encoded = pickle.loads(pickle.dumps(gpu.encode(rows)))
    for model in (cpu, gpu):
        found = model.score(encoded[[4, 0, 3]], method="ensemble").samples
        np.testing.assert_allclose(found, expected[[4, 0, 3]], atol=1e-4)
    done, engine = [], gpu._engine
    engine.draw(engine.prepare(rows), (engine.method(Sampling()),), on_progress=done.append)
    assert sum(done) == 5


@pytest.mark.parametrize("encoded_on_the_cpu", [False, True])
def test_rows_times_samples_stay_within_cudas_grid(shapes, encoded_on_the_cpu):
    cpu, gpu = (
        edgeuq.load(NUMBERS, device=name, max_batch_tokens=10**7) for name in ("cpu", "gpu")
    )
    rows = blobs(5000)[0]
    found = gpu.score(cpu.encode(rows) if encoded_on_the_cpu else rows, method="mc", raw=True)
    np.testing.assert_allclose(found.samples, cpu.score(rows, method="mc").samples, atol=1e-4)
    heads = {graph.file: graph for graph in open_bundle(NUMBERS).manifest.heads["mc"].graphs}
    sizes = [
        feed[heads[file].inputs[0]][0] * feed[heads[file].noise[0].input][0]
        for file, feed in shapes
        if file in heads
    ]
    assert 30_000 < max(sizes) <= 65_535


@functools.cache
def numbers_on_a_gpu(budget):
    return Engine(open_bundle(NUMBERS), Device("gpu", 0, PROVIDERS["cpu"]), 1, budget)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 150_000), st.integers(1, 10_000), st.sampled_from([1, 100, None, 10**9]))
def test_every_row_is_in_one_batch_that_fits(count, k, budget):
    engine = numbers_on_a_gpu(budget)
    count = min(count, 200 * engine.capacity(methods := (engine.method(Sampling("mc", k)),), 0))
    batches = [rows for rows, _ in engine.batches(engine.prepare(np.zeros((count, 4))), methods)]
    assert np.array_equal(np.concatenate([np.unique(rows) for rows in batches]), np.arange(count))
    assert all(len(rows).bit_count() == 1 and len(rows) * (k + 1) <= 65_535 for rows in batches)


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The providers that each session asks for, where the CPU answers for TensorRT."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(discovery, "_preload_cuda_libraries", lambda: None)
    calls, real = [], onnxruntime().InferenceSession

    class Recording(real):
        refuses_profiles = False

        def __init__(self, model, options, wanted, **more):
            calls.append(wanted)
            if self.refuses_profiles and "trt_profile_min_shapes" in wanted[0][1]:
                raise RuntimeError("Following input(s) has no associated shape profiles provided")
            super().__init__(model, options, ["CPUExecutionProvider"], **more)

        def get_providers(self):
            return ["TensorrtExecutionProvider"]

    monkeypatch.setattr(onnxruntime(), "InferenceSession", Recording)
    return calls


def on_tensorrt(bundle):
    return Engine(open_bundle(bundle), Device("tensorrt", 0, PROVIDERS["tensorrt"]))


def test_tensorrt_gets_a_range_that_holds_every_batch_and_a_cache(asked, tmp_path):
    engine = on_tensorrt(TEXT)
    ((_, encoder), cuda), ((_, head), _) = asked
    assert cuda == ("CUDAExecutionProvider", {"use_tf32": "0", "device_id": "0"})
    names = ("input_ids", "attention_mask", "token_type_ids")
    for end, shape in {"min": "1x1", "opt": "256x64", "max": "256x64"}.items():
        assert encoder[f"trt_profile_{end}_shapes"] == ",".join(f"{n}:{shape}" for n in names)
    batches = engine.batches(engine.prepare(sentences([1] * 600 + [90])), ())
    assert max(len(rows) for rows, _ in batches) == 256 and max(t for _, t in batches) == 64
    for options in (encoder, head):
        assert options["trt_engine_cache_enable"] == options["trt_timing_cache_enable"] == "True"
    assert len(list(tmp_path.glob("edgeuq/tensorrt/*"))) == 2


def test_other_weights_never_find_a_cached_engine(asked, tmp_path):
    bundles = map(open_bundle, (TEXT, TEXT, retrained(tmp_path / "other.edgeuq")))
    first, again, other = (
        tensorrt.engine_options(each, each.manifest.encoders[0].stages[0], 8) for each in bundles
    )
    assert first == again and first["trt_engine_cache_path"] != other["trt_engine_cache_path"]


def test_a_graph_that_tensorrt_takes_in_pieces_keeps_its_cache_without_the_range(asked):
    onnxruntime().InferenceSession.refuses_profiles = True
    on_tensorrt(TEXT)
    refused, accepted = (wanted[0][1] for wanted in asked[:2])
    assert accepted == {name: refused[name] for name in refused if "profile" not in name}


def test_a_model_that_minds_padding_gets_none():
    bundle = open_bundle(TEXT)
    settings = dataclasses.replace(bundle.manifest.preprocess, ignores_padding=False)
    bundle.manifest = dataclasses.replace(bundle.manifest, preprocess=settings)
    engine = Engine(bundle, Device("gpu", 0, PROVIDERS["cpu"]))
    prepared = engine.prepare(sentences([3, 3, 3, 5]))
    fed = [engine.feed(prepared, *batch)["input_ids"] for batch in engine.batches(prepared, ())]
    assert [each.shape for each in fed] == [(1, 7), (4, 5)]


def test_a_device_that_is_wrong_only_for_long_texts_is_refused_there(shapes, monkeypatch):
    run = OnnxRunner._run_bound

    def forgets_the_mask(session, feed, *more):
        if "attention_mask" in feed and feed["attention_mask"].shape[1] >= 32:
            feed = feed | {"attention_mask": np.ones_like(feed["attention_mask"])}
        return run(session, feed, *more)

    monkeypatch.setattr(OnnxRunner, "_run_bound", forgets_the_mask)
    model = edgeuq.load(TEXT, device="gpu")
    assert len(model.score(sentences([5]))) == 1
    for _ in range(2):
        with pytest.raises(edgeuq.DeviceError, match="at 32 tokens"):
            model.score(sentences([20]))
