"""Rows that are not independent: named groups, copies and neighbours."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import edgeuq
from edgeuq import OptionError, RowError
from edgeuq.bench import bench, evaluate
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head, fit_novelty
from edgeuq.uncertainty.conformal import conformal_limit
from edgeuq.uncertainty.groups import HoldOut, find_groups
from tests.decisions.machines import readings

pytestmark = pytest.mark.filterwarnings("ignore")


def recordings(count, seed=0, length=40):
    """The windows of one recording differ little."""
    rows, truth = (np.repeat(each, length, axis=0) for each in readings(count, seed, faulty=0.5))
    rows += np.random.default_rng(seed).normal(0, 0.2, rows.shape).astype(np.float32)
    return rows, truth, np.repeat([f"pump {at}" for at in range(count)], length)


@pytest.fixture
def bundle(detector_bundle, copy_of):
    return copy_of(detector_bundle)


def test_groups_are_read_from_every_kind_of_source(bundle, run_cli, tmp_path):
    rows, truth, names = recordings(30)
    frame = pd.DataFrame(rows, columns=[*"pqrs"]).assign(unit=names, label=truth)
    frame.to_csv("a.csv", index=False)
    (tmp_path / "a.jsonl").write_text(
        "".join(f"{json.dumps(r)}\n" for r in frame.to_dict("records"))
    )
    np.savez("a.npz", X=rows, y=truth, unit=names)
    (fit,) = calibrate((rows, truth), bundle, method="softmax", groups=names)
    assert (fit.groups, fit.grouped_by) == (30, "column") and 30 <= fit.effective_rows < 60
    for data in ("a.csv", "a.jsonl", "a.npz", (frame, truth)):
        (same,) = calibrate(data, bundle, method="softmax", groups="unit")
        assert (same.groups, same.effective_rows) == (30, fit.effective_rows)
    printed = run_cli("calibrate", "a.csv", "--group-column", "unit").stdout
    assert f"They lie in 30 groups, which are worth {fit.effective_rows}" in printed

    model = edgeuq.load(bundle)
    with pytest.raises(OptionError, match=r"needs 45 groups .* form 30\."):
        model.score(rows, max_error=0.05)
    with pytest.raises(OptionError, match=r"needs 45 groups .* truly are fault.* about 45 groups"):
        model.score(rows, max_miss={"fault": 0.05})
    with pytest.raises(OptionError, match=r"in 30 groups are worth .* such groups"):
        model.score(rows, coverage=0.995)


def test_groups_that_cannot_be_read_are_refused(bundle):
    rows, truth, names = recordings(3)
    np.savez("a.npz", X=rows, y=truth)
    for data, groups, message in (
        ("a.npz", "unit", "no column 'unit' in a.npz"),
        ((rows, truth), names[1:], "one value for each"),
        ((rows, truth), [*names[:-1], None], "Row 120: its group is missing"),
    ):
        with pytest.raises(RowError, match=message):
            calibrate(data, bundle, groups=groups)


def test_a_limit_on_misses_holds_for_recordings_that_nobody_named(bundle):
    new, truth, _ = recordings(3000, 999, length=1)
    broken = given = 0
    for seed in range(40):
        rows, known, _ = recordings(60, seed, length=20)
        (fit,) = calibrate((rows, known), bundle, method="softmax", calibrator="temperature")
        assert fit.grouped_by == "neighbours"
        try:
            scores = edgeuq.load(bundle).score(new, max_miss={"fault": 0.15})
        except OptionError:
            continue
        given += 1
        broken += ((scores.prediction == "ok") & ~scores.defer)[truth == 1].mean() > 0.15
    assert broken <= 4 and given >= 10


def test_copies_are_one_piece_of_evidence_and_common_inputs_are_not_copies(bundle):
    rows, truth = readings(40, 0, faulty=0.5)
    (fit,) = calibrate((np.tile(rows, (20, 1)), np.tile(truth, 20)), bundle, method="softmax")
    assert (fit.groups, fit.grouped_by, fit.effective_rows) == (40, "copies", 40)
    with pytest.raises(OptionError, match="needs 45 groups"):
        edgeuq.load(bundle).score(rows, max_error=0.05)

    rows, truth = readings(3000, 1, faulty=0.5)
    switches = 1.5 * (rows > 0.8)
    fit_novelty(switches[:1000], bundle)
    (fit,) = calibrate((switches[1000:], truth[1000:]), bundle, method="softmax")
    assert (fit.groups, fit.grouped_by) == (2000, "")
    assert not edgeuq.load(bundle).score(switches, max_error=0.1).defer.all()


@pytest.mark.parametrize("classes", [1, 2, 30])
@pytest.mark.parametrize("rows", [60, 1000])
def test_independent_rows_show_no_likeness_however_they_are_sorted_by_class(classes, rows):
    rng, found = np.random.default_rng(0), 0
    for _ in range(100):
        kinds = np.sort(rng.integers(classes, size=rows))
        misfit = rng.exponential(size=rows).round(rng.integers(3)) + 5 * kinds
        found += find_groups(None, None, kinds, misfit).groups is not None
    assert found <= 1


def test_blocks_outlast_the_likeness_also_where_only_a_rare_class_has_it():
    rng = np.random.default_rng(0)
    slow = lfilter([1], [1, -0.9], rng.normal(size=5000))
    blocks = find_groups(None, None, np.zeros(5000, int), slow).groups
    assert 20 < len(blocks) / len(set(blocks)) < 200

    kinds, misfit = (rng.random(5000) < 0.03).astype(int), rng.normal(size=5000)
    misfit[kinds == 1] = np.repeat(rng.normal(size=30), 10)[: kinds.sum()]
    blocks = find_groups(None, None, kinds, misfit).groups
    assert len(set(blocks[kinds == 1])) <= kinds.sum() / 8


def test_a_single_run_of_bad_rows_shows():
    rng = np.random.default_rng(0)
    for start in range(0, 1200, 100):
        misfit = rng.random(1200)
        misfit[start : start + 20] = rng.uniform(0.96, 1, 20)
        found = find_groups(None, None, rng.integers(2, size=1200), misfit)
        assert found.by == "neighbours" and len(set(found.groups[start : start + 20])) <= 4


def test_coverage_holds_for_new_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(25), 30)
    files = (rng.random(25)[groups] + rng.normal(0, 1e-3, 750) for _ in range(1000))
    assert 0.895 < np.mean([conformal_limit(scores, 0.9, groups) for scores in files]) < 0.93


def test_held_out_shares_take_whole_groups():
    groups = np.random.default_rng(0).integers(20, size=500)
    stay, held = HoldOut("a", 0.2).split(500, groups)
    assert sorted([*stay, *held]) == list(range(500)) and 100 <= len(held) < 140
    assert set(groups[stay]).isdisjoint(groups[held])


def test_fits_hold_out_whole_groups(bundle):
    rows, truth, names = recordings(13, length=47)
    assert fit_novelty(rows, bundle, groups=names).held_out_rows == 3 * 47
    pytest.importorskip("torch")
    assert fit_head("laplace", (rows, truth), bundle, groups=names).held_out_rows == 2 * 47


def test_intervals_are_as_wide_as_the_groups_make_them(bundle, hurried):
    rows, truth, names = recordings(100, length=16)
    scores = edgeuq.load(bundle).score(rows)
    alone, grouped = (evaluate(scores, truth, (), groups=each).metrics for each in (None, names))
    (run,) = bench((rows, truth), bundle, method="softmax", groups=names).runs
    for name in ("accuracy", "nll"):
        assert (
            3 < (grouped[name].high - grouped[name].low) / (alone[name].high - alone[name].low) < 5
        )
        assert run.methods[0].raw.metrics[name].low == pytest.approx(grouped[name].low)
