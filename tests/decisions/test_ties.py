"""A nearest-neighbour model gives a few distinct scores, each to a block of rows."""

import numpy as np
import pytest

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.pack import pack
from edgeuq.uncertainty.ties import clear_above
from tests.export.by_hand import exported, save_graph
from tests.pack.reader import run_packed

pytestmark = pytest.mark.filterwarnings("ignore")


def votes(count, seed):
    """The shares of seven neighbours among three classes, and a number that no weight reads."""
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet([0.5, 0.3, 0.2], count)
    truth = (rng.random(count)[:, None] > chances.cumsum(axis=1)).sum(axis=1)
    logs = np.log(np.maximum(rng.multinomial(7, chances) / 7, 1e-7))
    return np.column_stack([logs, rng.random(count)]).astype(np.float32), truth


@pytest.mark.parametrize("options", [{}, {"calibrator": "bias"}, {"sets": "aps"}])
def test_a_row_alone_a_batch_and_a_pack_decide_alike(options, tmp_path):
    text = "g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }"
    source = save_graph(tmp_path / "m.onnx", text, w=np.eye(4, 3, dtype=np.float32))
    bundle, (rows, truth) = exported(source, tmp_path)[0].path, votes(5000, 0)
    kinds = np.unique(rows[:, :3], axis=0, return_index=True)[1]
    limits = {"coverage": 0.85, "max_error": 0.15, "max_miss": {"2": 0.2}}
    for seed in range(1, 5):
        calibrate(votes(2000, seed), bundle, **options)
        model = edgeuq.load(bundle)
        scores = model.score(rows, **limits)
        assert scores.set[np.arange(5000), truth].mean() > 0.83
        alone = [model.score(rows[at], **limits) for at in kinds]
        packed = run_packed(pack(tmp_path / f"{seed}.onnx", bundle, **limits).path, rows)
        for name in ("set", "defer"):
            expected = getattr(scores, name)
            assert np.array_equal([getattr(each, name)[0] for each in alone], expected[kinds])
            assert np.array_equal(packed[name], expected)


def test_a_threshold_clears_a_block_and_stays_short_of_the_next():
    rng = np.random.default_rng(0)
    ascending = np.sort(np.repeat([0.2, 0.201, 0.6], 50) * rng.normal(1, 2e-7, 150))
    assert clear_above(ascending, 3) == pytest.approx(0.2005, abs=1e-6)
    assert 0.204 < clear_above(ascending, 99) < 0.3 < 0.61 < clear_above(ascending, 100) < 0.7
    assert 0.2 < clear_above(np.array([0.1, 0.2, 0.3]), 1) < 0.20001
