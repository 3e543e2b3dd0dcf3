"""What novelty sees of the raw input. The models here are blind to it on purpose."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from scipy.ndimage import gaussian_filter
from tokenizers import Tokenizer, models

import edgeuq
from edgeuq import EdgeuqWarning
from edgeuq.fit import fit_novelty
from edgeuq.fit.distances import clusters_of, fit_distances, fit_ranges
from edgeuq.graph.edit import IR_VERSION, OPSET, Builder, prune
from edgeuq.modalities.audio.clips import Clip
from edgeuq.modalities.audio.filter_bank import FilterBank
from edgeuq.modalities.audio.waveforms import AudioPreprocessor, AudioSettings
from edgeuq.modalities.image.pixels import ImagePreprocessor, ImageSettings
from edgeuq.modalities.modality import ModelInput
from edgeuq.modalities.statistics import InputStatistics, TokenShares
from edgeuq.modalities.tabular.preprocessor import NumberPreprocessor, NumberSettings
from edgeuq.modalities.text.tokens import token_kinds
from edgeuq.pack import pack
from edgeuq.pack.novelty import statistics_term
from edgeuq.pack.terms import Term
from edgeuq.uncertainty.novelty import INPUT, rank, rank_table
from tests.export.by_hand import exported, save_graph
from tests.pack.reader import assert_same_fields, run_packed


def windows(count, seed, steps=48):
    """Three channels of very different levels and sizes."""
    rng, shape = np.random.default_rng(seed), (count, 3, 1)
    waves = np.sin(rng.uniform(0.1, 0.5, shape) * np.arange(steps) + rng.uniform(0, 7, shape))
    signals = rng.lognormal(0, 0.3, shape) * waves + rng.normal(0, 0.2, (count, 3, steps))
    return signals * [[1], [50], [0.01]] + [[0], [1000], [1]]


def stuck(rows):
    rows, at = rows.copy(), (np.arange(len(rows)), np.arange(len(rows)) % 3)
    rows[at] = rows[at][:, :1]
    return rows


def values(shape, dtype="float32"):
    return [ModelInput(name="x", role="values", dtype=dtype, shape=("batch", *shape))]


def statistics(preprocessor, rows):
    """As NumPy gives them, once the nodes of a pack are seen to agree."""
    feed = preprocessor(rows).feed(slice(None))
    found = preprocessor.statistics(feed)
    assert found.shape == (len(rows), preprocessor.statistics.width) and found.dtype == np.float32
    np.testing.assert_allclose(as_nodes(preprocessor.statistics, feed), found, 1e-3, 1e-3)
    return found


def as_nodes(wanted, feed):
    ((name, given),) = feed.items()
    source = ir.val(name, ir.DataType.from_numpy(given.dtype), ["batch", *given.shape[1:]])
    graph = ir.Graph([source], [], nodes=[], opset_imports={"": OPSET}, name="statistics")
    graph.outputs.append(statistics_term(wanted, {name: Term(Builder(graph), source)}).value)
    prune(model := ir.Model(graph, ir_version=IR_VERSION))
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feed)[0]


def deferred(known, held_out, *new):
    """The share of each new set beyond 0.99, beside features that tell nothing."""
    rng = np.random.default_rng(0)
    known, held_out, *new = (
        {"last": rng.normal(size=(len(each), 4)), INPUT: each} for each in (known, held_out, *new)
    )
    fit = fit_distances(known, np.zeros(len(known[INPUT])), held_out, {})
    return [(fit.novelty(each) > 0.99).mean() for each in new]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("shape", [(3, 48), (48, 3), (1, 48, 3), (144,), (1, 144)], ids=str)
def test_a_stuck_channel_is_novel_in_any_layout(shape, scaled):
    def laid_out(rows):
        return (rows if shape in ((3, 48), (144,)) else rows.swapaxes(1, 2)).reshape(-1, 144)

    known = laid_out(windows(500, 0))
    scaling = {"mean": tuple(known.mean(0)), "std": tuple(known.std(0))} if scaled else {}
    numbers = NumberPreprocessor(NumberSettings(**scaling), values(shape))
    sets = known, *map(laid_out, (windows(500, 1), windows(1000, 2), stuck(windows(90, 3))))
    usual, odd = deferred(*(statistics(numbers, rows) for rows in sets))
    assert usual < 0.03 and odd == 1


@pytest.mark.parametrize("layout", [{}, {"channels_last": True, "dtype": "uint8"}], ids=str)
def test_flat_noisy_and_blurred_frames_are_novel(layout):
    rng = np.random.default_rng(0)

    def photos(count, blur=0):
        noise = rng.normal(size=(2, count, 32, 32, 3))
        scene = 8 * gaussian_filter(noise[0], (0, 3, 3, 0)) + rng.uniform(0.1, 0.3) * noise[1]
        scene = gaussian_filter(scene, (0, blur, blur, 0)) * rng.uniform(20, 50, (count, 1, 1, 1))
        return list((scene + rng.uniform(80, 170, (count, 1, 1, 1))).clip(0, 255).astype(np.uint8))

    shape, dtype = ((32, 32, 3), "uint8") if layout else ((3, 32, 32), "float32")
    images = ImagePreprocessor(ImageSettings(size=(32, 32), **layout), values(shape, dtype))
    usual = [each for _ in range(50) for each in photos(8)]
    flat = [np.full((32, 32, 3), level, np.uint8) for level in (0, 128, 255)]
    noise = list(rng.integers(0, 256, (5, 32, 32, 3), np.uint8))
    sets = usual[::2], usual[1::2], flat, noise, photos(20, blur=3)
    assert deferred(*(statistics(images, rows) for rows in sets)) == [1, 1, 1]


@pytest.mark.parametrize("bank", [None, FilterBank(window=200, hop=80, bands=16, frames=11)])
def test_silence_and_hiss_are_novel(bank):
    rng, time = np.random.default_rng(0), np.arange(1000)
    settings = AudioSettings(sample_rate=8000, min_samples=1000, max_samples=1000, filter_bank=bank)
    clips = AudioPreprocessor(settings, values((11, 16) if bank else (1000,)), {})
    tones = rng.uniform(0.1, 0.5, (300, 1)) * np.sin(rng.uniform(0.1, 0.4, (300, 1)) * time)
    tones += rng.normal(0, 0.01, tones.shape)
    sets = tones[::2], tones[1::2], np.zeros((1, 1000)), rng.normal(0, 0.2, (5, 1000))
    found = (statistics(clips, [Clip(x.astype(np.float32), 8000) for x in each]) for each in sets)
    assert deferred(*found) == [1, 1]


def test_the_statistics_are_what_the_manual_says():
    rows = windows(5, 0)
    found = statistics(NumberPreprocessor(NumberSettings(), values((3, 48))), rows.reshape(5, -1))
    spread, rough = np.log(rows.var(axis=2)), np.log(np.square(np.diff(rows, 2)).mean(axis=2))
    expected = np.hstack([rows.mean(axis=2), spread, rough, rough - spread])
    np.testing.assert_allclose(found, expected, 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        (lambda ids: models.WordPiece(ids, unk_token="?"), ["film", "##ed", "?"]),
        (lambda ids: models.BPE(ids, []), ["\u0120film", "ed", "<unk>"]),
        (lambda ids: models.BPE(ids, [], end_of_word_suffix="</w>"), ["film</w>", "ed", "<unk>"]),
        (lambda ids: models.Unigram([(t, 0) for t in ids], 3), ["\u2581film", "ed", "<unk>"]),
    ],
)
def test_split_and_unknown_words_are_counted_and_padding_is_not(model, tokens):
    tokenizer = Tokenizer(model({token: at for at, token in enumerate(["pad", *tokens])}))
    tokenizer.add_special_tokens(["[CLS]"])
    shares = InputStatistics((TokenShares(input="x", kinds=token_kinds(tokenizer, 0)),))
    feed = {"x": np.array([[4, 1, 2, 2, 3, 0, 0], [4, 1, 0, 0, 0, 0, 99]], np.int32)}
    for found in (shares(feed), as_nodes(shares, feed)):
        np.testing.assert_allclose(found, [[1 / 12, 2 / 12], [0, 0]], 1e-6)


def test_a_fit_sees_a_column_that_the_model_ignores_however_the_rows_come(tmp_path):
    text = "g (float[n, 3] x) => (float[n, 2] y) { a = MatMul(x, v) h = Tanh(a) y = MatMul(h, w) }"
    first = np.array([[1, 0, 1], [0, 1, -1], [0, 0, 0]], np.float32)
    result, _ = exported(save_graph(tmp_path / "m.onnx", text, v=first, w=(3, 2)), tmp_path)
    rows = np.random.default_rng(0).normal(size=(900, 3))
    assert fit_novelty(rows[180:], result.path, holdout=rows[:180]).statistics == 3
    model, new = edgeuq.load(result.path), np.array([[0, 0, 0], [0, 0, 9], [0, 0, -1e30]])
    scores = model.score(new, max_novelty=0.99)
    assert scores.defer.tolist() == [False, True, True]
    assert np.array_equal(model.score(model.encode(new)[::-1]).novelty, scores.novelty[::-1])
    packed = pack(tmp_path / "packed.onnx", result.path, max_novelty=0.99)
    assert_same_fields(run_packed(packed.path, new), scores)
    with pytest.warns(EdgeuqWarning, match="Left out 100 of the held-out rows"):
        fit_novelty(rows, result.path, holdout=rows[:100])


def test_no_kind_of_statistic_outshouts_the_others():
    """A long tail, a bound that many rows lie on, a rare flag and a constant."""

    def table(rows, seed):
        rng = np.random.default_rng(seed)
        z, u = rng.normal(size=(3, rows)), rng.random(rows)
        return np.column_stack([z[0], np.exp(2 * z[1]), z[2].clip(0), u < 0.002, np.full(rows, 7)])

    distances = fit_ranges(table(5000, 0)).distance(table(5000, 1))
    assert np.quantile(distances, 0.9) < 0.8 and np.quantile(distances, 0.99) < 1.2
    odd = np.array([[6, 1, 0, 0, 7], [0, 1, 0, 0, 7.1]])
    assert deferred(table(5000, 0), table(5000, 1), odd) == [1]


def test_classes_with_few_rows_share_a_mean_or_have_none():
    rows = np.arange(40)
    assert len(set(clusters_of(rows, rows))) == 1
    assert len(set(clusters_of(np.minimum(rows, 20), rows))) == 2
    assert (clusters_of(rows < 4, rows) < 0).tolist() == (rows < 4).tolist()
    copies = np.maximum(rows, 9)
    assert (clusters_of(rows < 10, copies) < 0).tolist() == (rows < 10).tolist()


@pytest.mark.parametrize("level", [0.99, 0.999, 0.9995])
def test_ranks_stay_true_near_the_top_of_many_rows(level):
    reference = np.random.default_rng(0).lognormal(0, 2, 20_000)
    beyond = (rank(reference, rank_table(reference)) > level).mean()
    assert beyond == pytest.approx(1 - level, rel=0.1)
