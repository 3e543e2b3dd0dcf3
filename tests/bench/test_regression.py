import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss

import edgeuq
from edgeuq.bench import bench, report
from edgeuq.calibration import calibrate

LEVELS = np.arange(1, 20) / 20


@pytest.mark.usefixtures("hurried")
def test_the_figures_match_references_and_reach_the_page(workshop):
    def noisy(name, count, seed):
        rows, _ = workshop.rows(count, seed)
        # So little noise that the NLL is negative.
        targets = workshop.logits(rows)[:, 0] + np.random.default_rng(seed + 9).normal(
            0, 0.01, count
        )
        return workshop.file(name, rows, targets), rows, targets

    bundle = workshop.regressor("m.edgeuq")
    calibrate(noisy("calibration.csv", 600, 1)[0], bundle)
    data, rows, targets = noisy("test.csv", 400, 2)
    results = bench(data, bundle, coverage=0.9)
    plain, mc = results.runs[0].methods
    assert plain.raw.metrics.keys() == {"rmse"}

    scores = edgeuq.load(bundle).score(rows, coverage=0.9)
    predicted = norm(scores.prediction, scores.std)
    expected = {
        "nll": -predicted.logpdf(targets).mean(),
        "pinball": np.mean([mean_pinball_loss(targets, predicted.ppf(q), alpha=q) for q in LEVELS]),
        "quantile_error": np.mean([abs(np.mean(targets <= predicted.ppf(q)) - q) for q in LEVELS]),
        "interval_coverage": np.mean((scores.lower <= targets) & (targets <= scores.upper)),
        "interval_width": np.mean(scores.upper - scores.lower),
    }
    for name, value in expected.items():
        assert plain.calibrated.metrics[name].value == pytest.approx(value, rel=1e-3), name
    assert (
        plain.calibrated.metrics["quantile_error"].low == 0 < mc.raw.metrics["quantile_error"].low
    )
    assert [each.chosen.method for each in results.recommendations] == ["softmax"]

    report(results, workshop.folder / "report.html")
    page = (workshop.folder / "report.html").read_text()
    assert page.count("predicted 90% interval") == 2 and "mean width" in page
