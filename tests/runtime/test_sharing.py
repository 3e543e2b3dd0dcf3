import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import edgeuq
from edgeuq.calibration import calibrate
from tests.blobs import blobs, sentences


def test_threads_that_share_a_predictor_get_what_each_would_alone(sampled_everywhere):
    # More kinds of request than are cached, with masks that grow, so that the threads collide.
    jobs = [(sentences([1 + job, 5], job), 1 + job % 12) for job in range(60)]

    def score(model, job):
        return model.score(job[0], method="mc", k=job[1]).samples

    alone, shared = (edgeuq.load(sampled_everywhere, threads=1) for _ in range(2))
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(score, [shared] * len(jobs), jobs))
    for job, found in zip(jobs, together, strict=True):
        np.testing.assert_allclose(found, score(alone, job), atol=1e-5)


def test_a_predictor_and_its_scores_cross_to_another_process(text_bundle, monkeypatch, tmp_path):
    monkeypatch.chdir(text_bundle.parent)
    model, texts = edgeuq.load(text_bundle.name), sentences([4, 9])
    expected = model.score(texts, method="mc").fields()
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(model.score, texts, method="mc").result().fields()
        with pytest.raises(edgeuq.EdgeuqError, match="Row 2: this model takes text"):
            pool.submit(model.score, ["fine", 3]).result()
    np.testing.assert_equal(found, expected)


def test_a_pickle_refuses_a_bundle_that_has_changed(mlp_bundle, copy_of):
    bundle = copy_of(mlp_bundle)
    pickled = pickle.dumps(edgeuq.load(bundle))
    calibrate(blobs(100), bundle)
    with pytest.raises(edgeuq.EdgeuqError, match="has changed since"):
        pickle.loads(pickled)
