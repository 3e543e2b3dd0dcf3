"""From a log to a sheet, and from its labels to a verdict and a new calibration."""

import json

import numpy as np
import pandas
import pytest

import edgeuq
from edgeuq import OptionError, RowError, scoring
from edgeuq.bench import bench
from edgeuq.bench.replacement import replacement_text
from edgeuq.calibration import calibrate
from edgeuq.monitor import Monitor, report, sample
from edgeuq.monitor.betting import Draws
from edgeuq.tables import ReadOptions
from tests.deployed import classes

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


@pytest.fixture
def field(deployed, copy_of, tmp_path):
    """A bundle with a policy, its log, and each result with its truth."""
    bundle, log = copy_of(deployed().bundle), tmp_path / "log.jsonl"
    calibrate(classes(2000, 2), bundle, method="softmax", max_error=0.15, max_miss={"b": 0.2})
    rows, labels = classes(4000, 5)
    frame = pandas.DataFrame(rows, columns=list("pqrs")).assign(note="=1+1")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    reading = ReadOptions(keep=(*"pqrs", "note"))
    scoring.score(
        tmp_path / "rows.csv", bundle, output=tmp_path / "o.csv", log=log, reading=reading
    )
    logged = pandas.read_json(log, lines=True, dtype=False).assign(truth=labels)
    return bundle, log, logged.set_index("id")


def filled(log, logged, path, n=1000, seed=0):
    sample(log, path, n=n, seed=seed)
    sheet = pandas.read_csv(path)
    return sheet.assign(label=logged["truth"][sheet["id"]].tolist())


def test_a_sheet_hides_the_prediction_and_gives_the_true_rate(field, tmp_path):
    (bundle, log, logged), path = field, tmp_path / "sheet.csv"
    sheet = filled(log, logged, path)
    assert list(sheet) == ["id", *"pqrs", "note", "label", "draw"] and {*sheet["note"]} == {"'=1+1"}
    with pytest.raises(OptionError, match="may hold labels"):
        sample(log, path)
    sheet.to_csv(path, index=False)
    errors, misses = Monitor(bundle).measure(log, path)
    accepted, of_b = logged[~logged["defer"]], logged[logged["truth"] == "b"]
    assert errors.low < (accepted["prediction"] != accepted["truth"]).mean() < errors.high < 0.25
    assert misses.low < ((of_b["prediction"] != "b") & ~of_b["defer"]).mean() < misses.high

    sheet.sort_values("p").to_csv(path, index=False, sep=";", decimal=",", encoding="utf-8-sig")
    sheet.to_excel(tmp_path / "sheet.xlsx", index=False)
    for saved in (path, tmp_path / "sheet.xlsx", [path, path]):
        again = Monitor(bundle).measure(log, saved)[0]
        assert (again.rate, again.high) == pytest.approx((errors.rate, errors.high))
    sheet.assign(label=sheet["label"][:100]).to_csv(path, index=False)
    few = Monitor(bundle).measure(log, path)[0]
    assert (few.labels, few.verdict) == (100, "open") and few.high > errors.high


def test_labels_that_were_chosen_do_not_pass_for_a_sample(field, tmp_path):
    (bundle, log, logged), path = field, tmp_path / "sheet.csv"
    sheet = filled(log, logged, path)
    for changed, message in (
        (sheet[logged["defer"][sheet["id"]].to_numpy()], "no random part"),
        (sheet.drop(columns="draw"), "lacks the columns"),
        (sheet.assign(id=sorted(sheet["id"])), "does not belong with its `draw`"),
    ):
        changed.to_csv(path, index=False)
        with pytest.raises(RowError, match=message):
            Monitor(bundle).measure(log, path)


def test_a_new_class_breaks_the_promise_and_is_named(field, run_cli, tmp_path):
    (bundle, log, logged), path = field, tmp_path / "sheet.csv"
    sheet = filled(log, logged, path, 300)
    sheet.assign(label=np.where(sheet.index % 3, sheet["label"], "<d>")).to_csv(path, index=False)
    done = run_cli("monitor", log, "-b", bundle, "--labels", path, "-o", "summary.json")
    assert done.exit_code == 3 and json.loads(done.stdout.splitlines()[0])["verdict"] == "broken"
    assert "'<d>' (100)" in done.stderr
    report(tmp_path / "summary.json", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.index("The promise is broken.") < page.index("Rows that were deferred")
    assert "<d>" not in page


def test_a_sheet_calibrates_at_equal_chances(field, tmp_path):
    (bundle, log, logged), path = field, tmp_path / "sheet.csv"
    sheet = filled(log, logged, path, 2000)
    sheet.to_csv(path, index=False)
    fit, *_ = calibrate(path, bundle)
    accuracy = (logged["prediction"] == logged["truth"]).mean()
    assert fit.before["accuracy"] == pytest.approx(accuracy, abs=0.03)


def test_the_interval_holds_however_often_one_looks():
    rng, missed = np.random.default_rng(0), 0
    for _ in range(150):
        is_risky = rng.random(400) < 0.5  # a fifth of all rows, drawn 2.5 times as often
        hits = (rng.random(400) < np.where(is_risky, 0.2, 0.0125)).astype(float)
        weights = np.where(is_risky, 0.25, 1)
        looks = [Draws(hits[:n], weights[:n], np.ones(n)).interval() for n in range(50, 401, 50)]
        missed += any(not low <= 0.05 <= high for low, high in looks)
        assert looks[-1][1] - looks[-1][0] < 0.1
    assert missed <= 15


def test_the_bench_opens_with_whether_to_replace(field, tmp_path):
    strict = field[0].rename(tmp_path / "strict.edgeuq")
    calibrate(classes(2000, 2), strict, max_error=0.08, output=tmp_path / "stricter.edgeuq")
    given = classes(1000, 7), [tmp_path / "stricter.edgeuq", strict]
    found = bench(*given, method="softmax", device="cpu").replacement
    wrong, deferred, _ = found.differences
    assert wrong.change.value == found.worse == 0 and deferred.change.high < 0
    assert "in one way, and worse in another" in replacement_text(found)[0]


def test_a_summary_never_replaces_the_sheet(field, run_cli, tmp_path):
    (bundle, log, logged), path = field, tmp_path / "sheet.csv"
    filled(log, logged, path, 50).to_csv(path, index=False)
    before, done = (
        path.read_bytes(),
        run_cli("monitor", log, "-b", bundle, "--labels", path, "-o", path),
    )
    assert "would destroy an input" in done.stderr and path.read_bytes() == before


def test_one_seed_draws_a_longer_sheet_afresh(field, tmp_path):
    first, second = (filled(*field[1:], tmp_path / f"{n}.csv", n)["id"] for n in (100, 101))
    assert first.isin(second).sum() < 20


def test_a_sheet_keeps_inputs_that_are_named_like_results(deployed, tmp_path):
    """And a label that was given by its index is guarded as well as by its name."""
    names, log = ["entropy", "energy", "r"], tmp_path / "other.jsonl"
    pandas.DataFrame(classes(500, 5)[0], columns=list("pqrs")).assign(energy=1, entropy=2).to_csv(
        tmp_path / "rows.csv", index=False
    )
    options = {"log": log, "reading": ReadOptions(keep=tuple(names)), "max_miss": {"1": 0.2}}
    scoring.score(tmp_path / "rows.csv", deployed().bundle, output=tmp_path / "o.csv", **options)
    drawn = sample(log, tmp_path / "sheet.csv", n=50)
    assert list(pandas.read_csv(tmp_path / "sheet.csv")) == ["id", *names, "label", "draw"]
    assert drawn.forecasts[-1].name == "the rows that are b are missed"


def test_a_bundle_that_mends_the_promise_replaces_one_that_defers_less(field, tmp_path):
    def is_doubtful(rows):
        doubt = edgeuq.load(field[0]).score(rows, raw=True).uncertainty
        return doubt > np.median(doubt)

    def noisy(seed):
        rows, labels = classes(3000, seed)
        return rows, np.where(is_doubtful(rows), np.roll(labels, 1), labels)

    limit, new = {"max_error": 0.2, "max_miss": {"b": 0.9}}, tmp_path / "new.edgeuq"
    calibrate(classes(2000, 2), field[0], **limit)
    calibrate(noisy(3), field[0], output=new, **limit)
    found = bench(noisy(4), [field[0], new], method="softmax", device="cpu").replacement
    assert found.differences[1].change.low > 0
    assert "only that keeps its limit" in replacement_text(found)[0]
