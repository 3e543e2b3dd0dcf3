"""A regressor of several targets, and deferring by the width of an interval."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import xgboost
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning, OptionError, RowError
from edgeuq.bench import evaluate
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head, fit_novelty
from edgeuq.monitor import Monitor
from edgeuq.pack import pack
from tests.models import quiet_export
from tests.pack.reader import assert_same_fields, run_packed

NAMES, SCALES = ["power", "wear"], np.array([1e4, 1e-3])


def draw(count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, 2))
    noise = rng.normal(size=(count, 2)) + rng.normal(size=(count, 1))
    return rows, (3 * rows + noise / 2**0.5) * SCALES


def table(count, seed):
    return pd.DataFrame(np.hstack(draw(count, seed)), columns=["a", "b", *NAMES])


@pytest.fixture
def two(export_once, copy_of):
    def arguments():
        rows = table(2000, 0)
        model = LinearRegression().fit(rows[["a", "b"]], rows[NAMES])
        return {"source": model, "example": rows, "labels": NAMES}

    return copy_of(export_once("two-targets", arguments))


def covered(scores, truth):
    return ((scores.lower <= truth) & (truth <= scores.upper)).reshape(len(truth), -1).all(axis=1)


@pytest.mark.parametrize("count", [20, 300])
def test_the_coverage_is_joint_and_each_interval_has_its_own_scale(count, two):
    (rows, truth), shares, widths = draw(5000, 1), [], []
    for seed in range(2, 62 if count == 20 else 17):
        calibrate(draw(count, seed), two, force=True)
        scores = edgeuq.load(two).score(rows, coverage=0.9)
        shares.append(covered(scores, truth).mean())
        widths.append((scores.upper - scores.lower)[0] / SCALES)
    assert 0.885 < np.mean(shares) < (0.915 if count == 300 else 0.94)
    # Two normals with a correlation of a half both lie within 1.916 for 90% of the rows.
    np.testing.assert_allclose(
        np.mean(widths, axis=0), 2 * 1.916, rtol=0.04 if count == 300 else 0.25
    )
    assert {each.shape for each in scores.fields().values()} == {(5000, 2)}
    assert scores.labels == tuple(NAMES) and scores.quantiles([0.1, 0.5, 0.9]).shape == (5000, 2, 3)


def test_targets_are_read_by_name_from_any_file(two, tmp_path):
    rows, found = table(100, 1), []
    rows.iloc[:, ::-1].to_csv(tmp_path / "a.csv", index=False)
    rows.to_csv(tmp_path / "german.csv", sep=";", decimal=",")
    rows.to_parquet(tmp_path / "a.parquet")
    rows[["a", "b"]].assign(target=rows[NAMES].to_numpy().tolist()).to_json(
        tmp_path / "a.json", orient="records", double_precision=15
    )
    np.savez(tmp_path / "a.npz", X=rows[["a", "b"]], y=rows[NAMES])
    files = [tmp_path / name for name in ("a.csv", "german.csv", "a.parquet", "a.json", "a.npz")]
    for given in (draw(100, 1), (rows, rows[NAMES[::-1]]), *files):
        found.append(list(calibrate(given, two)[0].after.values()))
    np.testing.assert_allclose(found, [found[0]] * len(found), rtol=1e-6)
    rows.drop(columns="wear").to_csv(tmp_path / "a.csv")
    with pytest.raises(RowError, match="Add a column for each of 'power', 'wear'"):
        calibrate(tmp_path / "a.csv", two)
    with pytest.raises(RowError, match="Row 1, target 'wear'"):
        calibrate((rows, rows[NAMES].assign(wear="much")), two)


def test_the_commands_give_a_column_for_each_target(two, run_cli, tmp_path):
    table(400, 1).to_csv(tmp_path / "held.csv", index=False)
    table(600, 2).to_csv(tmp_path / "new.csv", index=False)
    assert "RMSE of wear" in run_cli("calibrate", "held.csv").stdout
    for name in ("r.csv", "r.jsonl"):
        flags = "--coverage", 0.9, "--keep", "power", "--keep", "wear"
        assert run_cli("score", "new.csv", *flags, "-o", name).exit_code == 0
        watched = run_cli(
            "monitor", name, "--coverage", 0.9, "--label-column", "wear", "-o", "s.json"
        )
        summary = json.loads((tmp_path / "s.json").read_text())
        assert (watched.exit_code, summary["labelled"], summary["alarms"]) == (0, 600, [])
        assert "has `lower`" in run_cli("monitor", name).stderr
    scores = edgeuq.load(two).score(draw(600, 2)[0], coverage=0.9)
    written = pd.read_csv(tmp_path / "r.csv")
    for field in ("prediction", "std", "lower", "upper"):
        own = written[[f"{field}_{name}" for name in NAMES]]
        np.testing.assert_allclose(own, getattr(scores, field), rtol=1e-6)
    shown = run_cli("score", "new.csv", "--coverage", 0.9, "--format", "table").stdout
    assert shown.split()[:7] == ["row", "power", "lower", "upper", "wear", "lower", "upper"]
    benched = run_cli("bench", "new.csv", "--coverage", 0.9).stdout
    assert "have all targets covered" in benched and ": wear" in benched
    figures = evaluate(scores, draw(600, 2)[1]).metrics
    assert figures["interval_coverage"].value == covered(scores, draw(600, 2)[1]).mean()
    assert figures["rmse:wear"].value == pytest.approx(1e-3, rel=0.1)


def test_the_monitor_names_the_target_that_moved_and_a_pack_agrees(two, tmp_path):
    fit_novelty(draw(500, 3)[0], two, holdout=draw(500, 4)[0])
    calibrate(draw(500, 4), two)
    rows, limits = draw(300, 5)[0], {"coverage": 0.9, "max_novelty": 0.99}
    scores = edgeuq.load(two).score(rows + [0, 2], **limits)  # noqa: RUF005
    told = {alarm.what for alarm in Monitor(two, **limits).update(scores)}
    assert "prediction_wear" in told and "prediction_power" not in told
    found = run_packed(pack(tmp_path / "m.onnx", two, **limits).path, rows + [0, 2])  # noqa: RUF005
    for field in ("prediction", "std", "lower", "upper"):
        np.testing.assert_allclose(
            found[field] / SCALES, getattr(scores, field) / SCALES, atol=1e-4
        )
    with pytest.raises(OptionError, match="predicts one target"):
        fit_head("gaussian", draw(100, 6), two)


def test_a_source_says_that_it_has_targets_or_calibrate_names_the_flag(tmp_path):
    rows, truth = draw(300, 0)
    boosted = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(rows, truth / SCALES)
    linear = LinearRegression().fit(rows, truth / SCALES)
    onnx.save(to_onnx(linear, rows[:1].astype(np.float32)), tmp_path / "m.onnx")
    for source, model in ((boosted, boosted), (tmp_path / "m.onnx", linear)):
        path = quiet_export(source, tmp_path / "m.edgeuq", example=rows, force=True).path
        np.testing.assert_allclose(
            edgeuq.load(path).score(rows).prediction, model.predict(rows), atol=1e-4
        )
    network = torch.nn.Linear(2, 2)
    path = quiet_export(network, tmp_path / "m.edgeuq", force=True).path
    np.savez(tmp_path / "a.npz", X=rows, y=truth)
    for given in ((rows, truth), (rows, truth[:, 0]), tmp_path / "a.npz"):
        with pytest.raises(EdgeuqError, match='output_kind="value"'):
            calibrate(given, path)
    scaling = {"target_mean": [5, -1], "target_std": SCALES}
    quiet_export(network, path, force=True, output_kind="value", preprocess=scaling)
    expected = network(torch.tensor(rows).float()).detach().numpy() * SCALES + [5, -1]
    np.testing.assert_allclose(edgeuq.load(path).score(rows).prediction, expected, 1e-5, 0.01)


def spread(count, seed):
    """The model overstates how much its spread matters, so its narrow rows are overconfident."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, 2))
    return rows, rows[:, 0] + np.exp(0.3 * rows[:, 1]) * rng.normal(size=count)


@pytest.fixture
def varying(export_once, copy_of):
    def arguments():
        model = torch.nn.Linear(2, 2, bias=False)
        model.weight.data = torch.diag(torch.tensor([1.0, 1.4]))
        return {"source": model, "output_kind": "gaussian:log-variance"}

    return copy_of(export_once("varying-width", arguments))


def test_the_coverage_holds_among_the_rows_that_a_width_accepts(varying):
    (rows, truth), held, naive = spread(10_000, 0), [], []
    for seed in range(1, 41):
        calibrate(spread(500, seed), varying)
        model = edgeuq.load(varying)
        scores, plain = (model.score(rows, coverage=0.9, max_width=w) for w in (4.5, None))
        np.testing.assert_array_equal(scores.defer, scores.upper - scores.lower > 4.5)
        assert 0.2 < scores.defer.mean() < 0.8
        held.append(covered(scores, truth)[~scores.defer].mean())
        naive.append(covered(plain, truth)[plain.upper - plain.lower <= 4.5].mean())
    assert 0.892 < np.mean(held) < 0.915 and np.mean(naive) < 0.87


def test_a_width_works_in_a_pack_the_monitor_and_beside_novelty(varying, run_cli, tmp_path):
    fit_novelty(spread(500, 1)[0], varying, holdout=spread(900, 2)[0])
    calibrate(spread(900, 2), varying)
    (rows, truth), limits = (
        spread(2000, 3),
        {"coverage": 0.9, "max_width": 4.5, "max_novelty": 0.98},
    )
    scores = edgeuq.load(varying).score(rows, **limits)
    assert set(scores.defer_reason) == {None, "novel", "too-wide"}
    assert_same_fields(
        run_packed(pack(tmp_path / "m.onnx", varying, **limits).path, rows), scores, 1e-4
    )
    assert Monitor(varying, **limits).update(scores, np.where(scores.defer, 99, truth)) == []
    (alarm, *_) = Monitor(varying, **limits).update(scores, truth + 2)
    assert "accepted rows with a label" in alarm.message
    with pytest.raises(OptionError, match="max_width"):
        Monitor(varying, **limits | {"max_width": None, "max_novelty": None}).update(scores)
    np.save(tmp_path / "rows.npy", rows)
    done = run_cli(
        "score", "rows.npy", "--coverage", 0.9, "--max-width", 4.5, "--max-novelty", 0.98
    )
    assert [json.loads(line)["defer"] for line in done.stdout.splitlines()] == scores.defer.tolist()


def test_a_width_that_cannot_be_kept_says_what_can(varying, two, mlp_bundle):
    calibrate(spread(500, 1), varying)
    model, rows = edgeuq.load(varying), spread(50, 2)[0]
    with pytest.raises(OptionError, match="narrowest that the calibration supports") as refused:
        model.score(rows, coverage=0.9, max_width=0.5)
    nearest = float(str(refused.value).partition("supports is ")[2].partition(". ")[0])
    assert model.score(rows, coverage=0.9, max_width=nearest).defer.mean() > 0.5
    for options, message in (
        ({"max_width": 3}, "Add `coverage`"),
        ({"coverage": 0.9, "max_width": -1}, "a width above 0"),
        ({"coverage": 0.9, "max_width": {"wear": 1}}, "no target"),
    ):
        with pytest.raises(OptionError, match=message):
            model.score(rows, **options)
    with pytest.raises(OptionError, match="has no interval"):
        edgeuq.load(mlp_bundle).score(np.zeros(4), coverage=0.9, max_width=1)

    calibrate(draw(200, 1), two)
    with pytest.raises(OptionError, match=r"same width.*ensemble"):
        edgeuq.load(two).score(rows, coverage=0.9, max_width={"wear": 1e-3})
    with pytest.warns(EdgeuqWarning, match="defers no row"):
        assert not edgeuq.load(two).score(rows, coverage=0.9, max_width={"wear": 1}).defer.any()


def test_one_width_for_every_row_names_the_fit_that_makes_it_vary(tmp_path):
    model = torch.nn.Linear(2, 1)
    bundle = quiet_export(model, tmp_path / "m.edgeuq", output_kind="value").path
    calibrate(spread(200, 1), bundle)
    with pytest.raises(OptionError, match="edgeuq fit gaussian"):
        edgeuq.load(bundle).score(np.zeros(2), coverage=0.9, max_width=1)
