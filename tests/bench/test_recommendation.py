import numpy as np

from edgeuq.bench.advice import Candidate, recommend
from edgeuq.bench.intervals import Resampled
from edgeuq.bench.results import Choice


def candidate(method, value, ms, *, bundle="a", metric="nll", device="cpu"):
    noise = np.random.default_rng(list(f"{method}{bundle}".encode())).normal(0, 0.01, 500)
    resampled = Resampled(value, value + noise)
    choice = Choice(
        bundle=bundle,
        name=method,
        method=method,
        calibrated=False,
        measure=None,
        options=(),
        figure=resampled.estimate(),
        mean_ms=ms,
    )
    return Candidate(choice, device, metric, resampled, bundle, 21 if method == "mc" else 1)


def test_timing_noise_cannot_make_mc_cheaper_than_softmax():
    (found,) = recommend([candidate("mc", 0.30, ms=5), candidate("softmax", 0.31, ms=10)])
    assert (found.chosen.name, found.best.name, found.softmax_is_enough) == ("softmax", "mc", True)


def test_a_clear_gain_is_worth_its_cost():
    (found,) = recommend([candidate("softmax", 0.40, ms=1), candidate("mc", 0.30, ms=20)])
    assert (found.chosen.name, found.softmax_is_enough) == ("mc", False)


def test_a_higher_auroc_is_the_better_one():
    rivals = [candidate(m, v, 1, metric="ood_auroc") for m, v in (("softmax", 0.7), ("mc", 0.9))]
    assert [found.chosen.name for found in recommend(rivals)] == ["mc"]


def test_each_device_gets_the_bundle_that_is_clearly_faster_on_it():
    times = {("cpu", "a"): 10, ("cpu", "b"): 6, ("cuda", "a"): 2, ("cuda", "b"): 1.95}
    rivals = [candidate("softmax", 0.3, ms, bundle=b, device=d) for (d, b), ms in times.items()]
    assert {each.device: each.chosen.bundle for each in recommend(rivals)} == {
        "cpu": "b",
        "cuda": "a",
    }
