"""Damaged result files: a page or a clear error, and nothing else."""

import pytest

from edgeuq import EdgeuqError
from edgeuq.bench import bench, charts, read_results, report
from edgeuq.calibration import calibrate
from tests.fuzzing import damaged_bytes, damaged_json, fuzz


@pytest.mark.usefixtures("hurried")
@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_a_damaged_result_file(fitted, workshop, tmp_path, monkeypatch):
    path, draw = tmp_path / "results.json", charts.as_svg
    rows, _ = workshop.rows(100, 1)
    data, bundle = workshop.file("a.csv", rows, rows[:, 0]), workshop.regressor("m.edgeuq")
    calibrate(data, bundle)
    bench(data, bundle, output=path)
    originals = [path.read_text(), (fitted[0].folder / "results.json").read_text()]

    def attempt(rng):
        if rng.random() < 0.1:
            path.write_bytes(damaged_bytes(rng.choice(originals).encode(), rng))
        else:
            path.write_text(damaged_json(rng.choice(originals), rng))
        # Every chart is plotted, but laying one out takes ten times as long.
        monkeypatch.setattr(charts, "as_svg", lambda axes: draw(axes) if rng.random() < 0.1 else "")
        report(path, tmp_path / "report.html")

    fuzz(20, attempt)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"reliability":', '"error_low":', "intervals of softmax are incomplete"),
        ('"name": "softmax"', '"name": "\\ud800"', "cannot be a method's name"),
        ('"timings": ', f'"timings": {10**30}', "holds 10+, which is too large"),
    ],
)
def test_what_the_page_could_not_draw_is_refused(fitted, tmp_path, old, new, message):
    path = tmp_path / "results.json"
    path.write_text((fitted[0].folder / "results.json").read_text().replace(old, new))
    with pytest.raises(EdgeuqError, match=message):
        read_results(path)
