"""Batches that run side by side give what they give one after another."""

import threading

import numpy as np
import pytest
from PIL import Image

import edgeuq
from edgeuq.runtime.devices.session import Session
from tests.blobs import sentences
from tests.stored_bundles import RELEASED, TEXT

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


@pytest.fixture
def threads(monkeypatch):
    seen, run = set(), Session.run
    monkeypatch.setattr(
        Session, "run", lambda *a, **k: seen.add(threading.get_ident()) or run(*a, **k)
    )
    return seen


@pytest.mark.parametrize("early_exit", [False, True])
def test_many_batches_keep_their_order_and_results(threads, early_exit):
    texts = sentences(np.random.default_rng(0).integers(1, 30, 600))
    alone, several = (edgeuq.load(TEXT, threads=n, early_exit=early_exit) for n in (1, 3))
    right = alone.score(texts, method="mc").fields()
    assert len(threads) == 1
    for name, values in several.score(texts, method="mc").fields().items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, right[name], 1e-4, 1e-5)
        else:
            assert values.tolist() == right[name].tolist()
    assert len(threads) > 1 and not [t for t in threading.enumerate() if t.ident in threads][1:]


def test_a_budget_of_memory_is_for_one_batch_at_a_time(threads):
    edgeuq.load(TEXT, threads=3, max_batch_tokens=32).score(sentences([20] * 100))
    assert len(threads) == 1


def test_the_earliest_bad_row_is_the_one_named(tmp_path, threads, monkeypatch):
    monkeypatch.setattr("edgeuq.runtime.engine._CPU_BATCH_TOKENS", 1e-9)
    Image.new("RGB", (9, 9)).save(good := tmp_path / "good.png")
    (bad := tmp_path / "bad.png").write_text("no picture")
    rows = [bad if at in (17, 18, 30) else good for at in range(40)]
    model = edgeuq.load(RELEASED / "image-int8.edgeuq", threads=3)
    with pytest.raises(edgeuq.RowError, match="Row 18"):
        model.score(rows)
    assert list(model.score(rows, on_error="skip").errors) == [17, 18, 30] and len(threads) > 1
