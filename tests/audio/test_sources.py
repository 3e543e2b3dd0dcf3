"""Exporting models of sound, each against its own library."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from scipy.special import softmax
from torch import nn

import edgeuq
from edgeuq.bundle import open_bundle
from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.pack import pack
from edgeuq.runtime.loader import self_check
from edgeuq.tables import ReadOptions
from tests.audio import sounds
from tests.audio.sounds import level_meter, noisy_tones, saved, tone
from tests.export.by_hand import run_graph, save_graph
from tests.export.guarantees import check_guarantees
from tests.models import quiet_export

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def at_rate(clips, rate):
    return [{"array": clip, "sampling_rate": rate} for clip in clips]


def through(model, extractor):
    return lambda row: (
        model(
            **extractor(row["array"], sampling_rate=row["sampling_rate"], return_tensors="pt")
        ).logits
    )


def opened(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def wav2vec2_bundle(export_once, tmp_path_factory):
    def arguments():
        folder = saved(tmp_path_factory.mktemp("wav2vec2"), *sounds.waveform_classifier())
        return {"source": folder, "preprocess": {"seconds": 2}}

    return export_once("wav2vec2", arguments)


@pytest.fixture(scope="module")
def ast_bundle(export_once, tmp_path_factory):
    def arguments():
        return {"source": saved(tmp_path_factory.mktemp("ast"), *sounds.spectrogram_classifier())}

    return export_once("ast", arguments)


def test_wav2vec2_matches_on_each_clip_unpadded(wav2vec2_bundle):
    model, extractor = sounds.waveform_classifier()
    # 720 to 1039 samples make the same frames, and the first layer's statistics tell them apart.
    rows = at_rate(noisy_tones([400, 720, 1039, 720, 5000, 32_000], 16000), 16000)
    check_guarantees(wav2vec2_bundle, model, rows, through(model, extractor))


def test_wav2vec2_cuts_before_it_normalises_and_fills_a_clip_below_one_frame(wav2vec2_bundle):
    model, extractor = sounds.waveform_classifier()
    long, short = noisy_tones([40_000, 50], 16000)
    with pytest.warns(EdgeuqWarning, match="1 of 2 audio clips were cut .* 2 s"):
        found = edgeuq.load(wav2vec2_bundle).score([long, short], sample_rate=16000).samples[:, 0]
    rows = at_rate([long[:32_000], np.pad(short, (0, 350))], 16000)
    with torch.no_grad():
        expected = torch.cat([through(model, extractor)(row) for row in rows])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_layerdrop_hides_no_dropout(wav2vec2_bundle):
    sites = open_bundle(wav2vec2_bundle).manifest.encoders[0].sites
    assert [s.rate for s in sites if s.name.endswith("attention_dropout")] == [0.1]


def test_the_self_check_counts_frames_and_not_samples(wav2vec2_bundle, monkeypatch):
    engine, counts = edgeuq.load(wav2vec2_bundle)._engine, []
    full_pass = engine.full_pass
    monkeypatch.setattr(engine, "full_pass", lambda f, n: counts.append(n) or full_pass(f, n))
    self_check(engine)
    assert counts == [16]


def test_a_packed_wav2vec2_is_fed_from_its_settings(wav2vec2_bundle, tmp_path):
    packed = pack(tmp_path / "a.onnx", wav2vec2_bundle, method="mc", k=3)
    assert json.loads(packed.settings_path.read_text())["preprocess"]["normalize"]
    session, model = opened(packed.path), edgeuq.load(wav2vec2_bundle)
    for clip in noisy_tones([400, 720, 32_000], 16000):
        scaled = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7)
        (found,) = session.run(["probabilities"], {"input_values": scaled[None]})
        expected = model.score(clip, sample_rate=16000, method="mc", k=3).probabilities
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_ast_matches_on_short_silent_and_long_clips(ast_bundle):
    model, extractor = sounds.spectrogram_classifier()
    clips = [
        *noisy_tones([400, 559, 560, 7920, 12_000], 16000),
        tone(440, 0.3, 16000),
        np.zeros(900),
    ]
    check_guarantees(ast_bundle, model, at_rate(clips, 16000), through(model, extractor))


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_a_packed_ast_comes_with_its_filter_bank(ast_bundle, tmp_path):
    packed = pack(tmp_path / "a.onnx", ast_bundle)
    settings = json.loads(packed.settings_path.read_text())
    name = settings["preprocess"]["filter_bank_graph"]
    assert name in settings["sha256"] and packed.companion_paths == (tmp_path / name,)
    front, back = opened(tmp_path / name), opened(packed.path)
    for clip in noisy_tones([400, 3000, 12_000], 16000):
        (features,) = front.run(None, {"waveform": clip[None]})
        (found,) = back.run(["probabilities"], {"input_values": features})
        expected = edgeuq.load(ast_bundle).score(clip, sample_rate=16000).probabilities
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "method", "step"),
    [
        (sounds.spectrogram_classifier, "_extract_fbank_features", "the filter bank"),
        (sounds.spectrogram_classifier, "normalize", "the normalisation"),
        (sounds.waveform_classifier, "zero_mean_unit_var_norm", "the normalisation"),
    ],
)
def test_an_extractor_that_differs_stops_the_export(tmp_path, monkeypatch, build, method, step):
    model, extractor = build()
    folder, before = saved(tmp_path / "model", model, extractor), getattr(extractor, method)
    monkeypatch.setattr(
        type(extractor), method, lambda _, *a, **k: 1.02 * np.array(before(*a, **k))
    )
    with pytest.raises(EdgeuqError, match=f"differs from {type(extractor).__name__} in {step}"):
        quiet_export(folder, tmp_path / "a.edgeuq")
    assert not (tmp_path / "a.edgeuq").exists()


@pytest.mark.parametrize(
    ("build", "extractor", "preprocess", "message"),
    [
        (sounds.waveform_classifier, None, {}, 'feature extractor .* or give "sample_rate"'),
        (sounds.spectrogram_classifier, None, {"sample_rate": 16000}, "Save it beside the model"),
        (sounds.waveform_classifier, "Wav2Vec2", {"sample_rate": 8000}, "whose is 16000"),
        (sounds.waveform_classifier, "Wav2Vec2", {"normalize": False}, "whose is True"),
        (sounds.waveform_classifier, "Wav2Vec2", {"pad": True}, 'Add "seconds"'),
        (sounds.waveform_classifier, "Wav2Vec2", {"mean": 1}, "no use for"),
        (sounds.waveform_classifier, "Whisper", {}, "WhisperFeatureExtractor, which is not"),
        (sounds.spectrogram_classifier, "AST", {}, "extractor is its own"),
        (sounds.spectrogram_classifier, "AST", {"seconds": 11}, "spectrogram holds"),
    ],
)
def test_pretrained_models_are_refused_with_a_remedy(
    tmp_path, build, extractor, preprocess, message
):
    extractors = [getattr(transformers, f"{extractor}FeatureExtractor")()] if extractor else []
    folder = saved(tmp_path / "model", build()[0], *extractors)
    with pytest.raises(EdgeuqError, match=message):
        quiet_export(folder, tmp_path / "a.edgeuq", preprocess=preprocess)


def test_a_module_with_its_own_spectrogram_matches_on_clean_tones(listener_bundle):
    """Their empty bands are where a transform's rounding shows."""
    model = sounds.trained_listener()
    rows = at_rate([tone(300 * n, n / 24, 8000) for n in range(1, 7)], 8000)

    def logits_of(row):
        return model(torch.tensor(np.pad(row["array"], (0, 2000 - len(row["array"]))))[None])

    check_guarantees(listener_bundle, model, rows, logits_of)
    with torch.no_grad():
        expected = torch.cat([logits_of(row) for row in rows])
    np.testing.assert_allclose(
        edgeuq.load(listener_bundle).score(rows).samples[:, 0], expected, atol=3e-5
    )


def test_a_module_of_any_length_is_sampled_over_its_frames(tmp_path):
    model = sounds.Listener(size=256, window=200, hop=80).eval()
    result = quiet_export(
        model, tmp_path / "a.edgeuq", preprocess={"sample_rate": 8000}, sample="all"
    )
    assert result.sampled == ("frames.2", "head.0")
    assert "cut at 30 s" in result.assumed[0] and '"normalize"' in result.assumed[1]
    rows = at_rate(noisy_tones([129, 159, 160, 208, 209, 2560, 2688, 9000], 8000), 8000)
    check_guarantees(result.path, model, rows, lambda row: model(torch.tensor(row["array"])[None]))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_reduced_precision_leaves_the_spectrogram_alone(tmp_path, listener_bundle, precision):
    clips = [tone(200 * n, 0.2, 16000) / n**2 for n in range(1, 13)]
    reduced = quiet_export(
        sounds.trained_listener(),
        tmp_path / "a.edgeuq",
        preprocess={"sample_rate": 8000, "seconds": 0.25},
        precision=precision,
        example=clips,
        reading=ReadOptions(sample_rate=16000),
    ).path
    assert open_bundle(reduced).manifest.checks["precision_rows"] == 12
    found, expected = (
        edgeuq.load(each, device="cpu").score(clips, sample_rate=16000).probabilities
        for each in (reduced, listener_bundle)
    )
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_folder_of_clips_sets_the_scales_of_int8(tmp_path):
    text = """g (float[n, 1, 2000] x) => (float[n, 3] y) {
        c1 = Conv<strides = [8]>(x, w1)  r1 = Relu(c1)  c2 = Conv(r1, w2)  r2 = Relu(c2)
        mean = ReduceMean<keepdims = 0>(r2, axes)  y = MatMul(mean, w3) }"""
    weights = {"w1": (32, 1, 32), "w2": (32, 32, 3), "w3": (32, 3)}
    source = save_graph(tmp_path / "m.onnx", text, axes=[2], **weights)
    options = {"preprocess": {"sample_rate": 8000}, "precision": "int8"}
    example = sounds.write_folder(tmp_path / "clips", 24)
    bundle = quiet_export(source, tmp_path / "m.edgeuq", example=example, **options).path
    nodes = onnx.load(bundle / "encoder.onnx").graph.node
    assert [node.op_type for node in nodes if "Conv" in node.op_type] == ["QLinearConv"] * 2
    clips = np.float32([tone(pitch, 0.25, 8000) for pitch in sounds.PITCHES.values()])
    found = edgeuq.load(bundle).score(list(clips), sample_rate=8000).probabilities
    np.testing.assert_allclose(found, softmax(run_graph(source, clips[:, None]), 1), atol=0.01)


@pytest.mark.parametrize("shape", ["batch, 100", "1, 1, 100", "batch, 100, 1"])
def test_an_onnx_file_tells_its_length_and_its_layout(tmp_path, shape):
    source = level_meter(tmp_path / "a.onnx", shape)
    result = quiet_export(source, tmp_path / "a.edgeuq", preprocess={"sample_rate": 1000})
    found = edgeuq.load(result.path).score(np.full(40, 0.5), sample_rate=1000).samples[:, 0]
    np.testing.assert_allclose(found, [[0.1, 20]], rtol=1e-6)


@pytest.mark.parametrize(("pad", "power"), [(True, 0.1), (False, 0.25)])
def test_a_mask_that_the_model_needs_marks_the_clips_own_samples(tmp_path, pad, power):
    source = level_meter(tmp_path / "a.onnx", mask=True)
    preprocess = {"sample_rate": 1000, "seconds": 0.1, "pad": pad, "normalize": False}
    result = quiet_export(source, tmp_path / "a.edgeuq", preprocess=preprocess)
    found = edgeuq.load(result.path).score(np.full(40, 0.5), sample_rate=1000).samples[:, 0]
    np.testing.assert_allclose(found, [[power, 40]], rtol=1e-6)
    assert not any("clip" in each for each in result.assumed)


class WithLengths(nn.Module):
    def forward(self, waveform, lengths):
        return waveform[:, :2] * lengths[:, None]


class UpToThreeSeconds(nn.Module):
    def forward(self, waveform):
        return (waveform + torch.zeros(24_000)[: waveform.size(1)])[:, :2]


@pytest.mark.parametrize(
    ("model", "preprocess", "message"),
    [
        (nn.Linear(800, 2), {"seconds": 0.1}, 'no "sample_rate"'),
        (nn.Linear(800, 2), {"sample_rate": 8000}, 'give their "seconds"'),
        (nn.Linear(800, 2), {"sample_rate": 8000, "seconds": 1e9}, "asks for clips of"),
        (nn.Linear(800, 2), {"sample_rate": -1}, "not positive"),
        (nn.Conv1d(2, 2, 3), {"sample_rate": 8000, "seconds": 1}, "does not run on mono clips"),
        (WithLengths(), {"sample_rate": 8000}, "needs 'lengths'"),
        (UpToThreeSeconds(), {"sample_rate": 8000}, 'clip of 30 s.*Give the "seconds"'),
    ],
)
def test_own_models_are_refused_with_a_remedy(tmp_path, model, preprocess, message):
    with pytest.raises(EdgeuqError, match=message):
        quiet_export(model, tmp_path / "a.edgeuq", preprocess=preprocess)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", ["hubert", "wavlm", "unispeech-sat", "data2vec-audio", "wav2vec2-conformer"]
)
def test_the_wav2vec2_family_matches(tmp_path, architecture):
    model, extractor = sounds.waveform_classifier(architecture)
    bundle = quiet_export(saved(tmp_path / "m", model, extractor), tmp_path / "a.edgeuq").path
    rows = at_rate(noisy_tones([400, 720, 1039, 5000, 32_000], 16000), 16000)
    check_guarantees(bundle, model, rows, through(model, extractor))


def test_a_wav2vec2_that_takes_a_mask_matches_its_padded_batch(tmp_path):
    changes = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
    model, _ = sounds.waveform_classifier(**changes, use_weighted_layer_sum=True)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    folder = saved(tmp_path / "m", model, extractor)
    bundle = quiet_export(folder, tmp_path / "a.edgeuq", sample="all").path
    clips = noisy_tones([900, 5000, 32_000], 16000)
    with torch.no_grad():
        expected = model(**extractor(clips, True, sampling_rate=16000, return_tensors="pt")).logits
    found = edgeuq.load(bundle).score(clips, sample_rate=16000).samples[:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert pack(tmp_path / "a.onnx", bundle, method="mc", k=2).parity_error < 1e-4
