"""The three limits and `--top-classes`, as a user meets them."""

import csv
import json
import re

import numpy as np
import pytest

import edgeuq
from edgeuq import BundleError, EdgeuqWarning, OptionError
from edgeuq.bundle import open_bundle
from edgeuq.bundle.parts import store_parts
from edgeuq.calibration import calibrate
from edgeuq.calibration.hybrid import choose_novelty_share
from edgeuq.fit import fit_novelty
from edgeuq.pack import pack
from edgeuq.runtime.fitted_parts import parts_of
from edgeuq.uncertainty.metrics import auroc
from tests.backports import catch_warnings
from tests.decisions.machines import readings
from tests.multi_label.test_commands import export_faults, faults
from tests.pack.reader import assert_same_fields, read_settings, run_packed
from tests.stored_bundles import NUMBERS, TEXT, cases

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
LIMITS = {"max_novelty": 0.99, "max_miss": {"fault": 0.15}, "max_error": 0.015}
FLAGS = ("--max-novelty", 0.99, "--max-miss", "fault=0.15", "--max-error", 0.015)


def test_each_row_has_the_first_reason_that_applies(deciding_bundle):
    model, (rows, truth) = edgeuq.load(deciding_bundle), readings(20_000, 3)
    scores = model.score(rows, **LIMITS)
    novel = model.score(rows, max_novelty=0.99, raw=True).defer
    may_miss = model.score(rows, max_miss=LIMITS["max_miss"]).defer
    assert np.array_equal(novel, scores.novelty > 0.99) and 0.005 < novel.mean() < 0.02
    expected = np.select([novel, may_miss, scores.defer], ["novel", "may-miss", "uncertain"], "")
    assert [reason or "" for reason in scores.defer_reason] == expected.tolist()
    assert set(scores.defer_reason) == {None, "novel", "may-miss", "uncertain"}
    assert np.array_equal(scores.defer, expected != "")

    says_fault, accepted = scores.prediction == "fault", ~scores.defer
    assert not (may_miss & says_fault).any()
    assert (accepted & ~says_fault)[truth == 1].mean() < 0.15 < (~says_fault)[truth == 1].mean()
    assert (says_fault != truth)[accepted].mean() < 0.02  # one calibration in ten is above 0.015


def test_every_format_writes_the_reason(deciding_bundle, new_csv, run_cli):
    def written(form):
        return run_cli("score", new_csv[0], "-b", deciding_bundle, *FLAGS, "--format", form).stdout

    records = edgeuq.load(deciding_bundle).score(new_csv[1], **LIMITS).records()
    reasons = [record["defer_reason"] for record in records]
    assert [json.loads(line)["defer_reason"] for line in written("jsonl").splitlines()] == reasons
    cells = [row["defer_reason"] for row in csv.DictReader(written("csv").splitlines())]
    assert cells == [reason or "" for reason in reasons]
    assert " novel " in written("table").splitlines()[-1] and "None" not in written("table")


@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_a_pack_gives_the_reason_as_an_index(deciding_bundle, new_csv, run_cli, tmp_path, method):
    done = run_cli("pack", "-b", deciding_bundle, "-o", "m.onnx", "--method", method, *FLAGS)
    assert done.exit_code == 0, done.stderr
    scores = edgeuq.load(deciding_bundle).score(new_csv[1], method=method, **LIMITS)
    assert_same_fields(run_packed(tmp_path / "m.onnx", new_csv[1]), scores, 1e-4)
    settings = read_settings(tmp_path / "m.onnx")
    assert settings["defer_reasons"] == [None, "novel", "may-miss", "uncertain", "cut", "too-wide"]
    assert settings["scoring"].items() >= LIMITS.items()
    broken = run_packed(tmp_path / "m.onnx", np.full((1, 4), np.nan))
    assert broken["defer"].tolist() == [True] and broken["defer_reason"].tolist() == [1]


def test_several_labels_of_a_multi_label_model_each_have_their_limit(tmp_path):
    bundle, (rows, truth) = export_faults(tmp_path, ("Sigmoid",)).path, faults(5000, 2)
    calibrate(faults(3000, 1), bundle, method="softmax")
    limits = {"max_miss": {"hot": 0.05, 2: 0.1}, "max_error": 0.15}
    scores = edgeuq.load(bundle).score(rows, **limits)
    missed = truth & ~scores.prediction
    for label, limit in ((0, 0.05), (2, 0.1)):
        own = truth[:, label]
        assert (missed[:, label] & ~scores.defer)[own].mean() < limit < missed[own, label].mean()
    found = run_packed(pack(tmp_path / "m.onnx", bundle, **limits).path, rows[:300])
    assert_same_fields(found, edgeuq.load(bundle).score(rows[:300], **limits))


def test_a_number_can_be_deferred_as_novel_and_for_nothing_else(tmp_path):
    model, rows = edgeuq.load(NUMBERS), np.array(cases(NUMBERS)[0]["rows"])
    rows = np.vstack([rows, rows * 50])
    scores = model.score(rows, max_novelty=0.9)
    assert np.array_equal(scores.defer, scores.novelty > 0.9) and scores.defer_reason[-1] == "novel"
    packed = pack(tmp_path / "m.onnx", NUMBERS, max_novelty=0.9)
    assert_same_fields(run_packed(packed.path, rows), scores, 1e-3)
    for refused in ({"max_miss": {"1": 0.1}}, {"top_classes": 1}, {"max_error": 0.1}):
        with pytest.raises(OptionError, match="predicts a number"):
            model.score(rows, **refused)


@pytest.mark.parametrize(
    ("flag", "too_fine", "rows"),
    [
        ("--max-miss", "fault=0.001", r"needs 2,302 .* about 25,000 rows"),
        ("--max-error", "0.0005", r"needs 4,605 .* at least 4,605 rows"),
        ("--max-novelty", "0.9999", r"needs 9,999 held-out rows"),
        ("--coverage", "0.9999", r"needs 9,999 calibration rows"),
    ],
)
def test_a_refusal_gives_the_nearest_limit_and_the_rows(
    deciding_bundle, new_csv, run_cli, flag, too_fine, rows
):
    refused = run_cli("score", new_csv[0], "-b", deciding_bundle, flag, too_fine)
    assert refused.exit_code == 1 and re.search(rows, refused.stderr), refused.stderr
    nearest = re.search(rf"they support is {flag} (\S+)\. ", refused.stderr)[1]
    assert run_cli("score", new_csv[0], "-b", deciding_bundle, flag, nearest).exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_miss": {"falt": 0.1}}, "'falt', which is not one .* 'ok', 'fault'"),
        ({"max_miss": {"fault": 0.1, "Fault": 0.2}}, "fault twice"),
        ({"max_miss": {"fault": 5}}, "above 0 and below 1"),
        ({"max_miss": 0.05}, "a limit for each label"),
        ({"max_miss": "fault=0.05"}, "a limit for each label"),
        ({"max_miss": {"fault": 0.1}, "raw": True}, "raw=True turns off"),
        ({"max_miss": {"fault": 0.1}, "method": "mc", "k": 3}, "`max_miss` needs. Calibrate"),
        ({"max_miss": {"fault": 1e-3}}, re.escape("support is max_miss={'fault': 0.006")),
        ({"max_novelty": 99}, "above 0 and below 1"),
        ({"top_classes": 0}, "from 1 up"),
    ],
)
def test_what_cannot_be_meant_is_refused(deciding_bundle, options, message):
    with pytest.raises(OptionError, match=message):
        edgeuq.load(deciding_bundle).score(np.zeros((1, 4)), **options)


@pytest.mark.parametrize("given", ["fault", "0.05", "=0.05", "fault=", "fault=5%", "fault=1"])
def test_a_miswritten_limit_is_a_usage_error(deciding_bundle, run_cli, given):
    done = run_cli("score", "-b", deciding_bundle, "--max-miss", given, input="0,0,0,0\n")
    assert done.exit_code == 2 and "--max-miss" in done.stderr


def test_99_held_out_rows_resolve_one_in_a_hundred_and_98_do_not(detector_bundle, copy_of):
    bundle, far = copy_of(detector_bundle), np.full((1, 4), 30.0)
    with pytest.raises(OptionError, match="edgeuq fit novelty TRAIN"):
        edgeuq.load(bundle).score(far, max_novelty=0.99)
    fit_novelty(readings(300, 1), bundle, holdout=readings(98, 2)[0])
    with pytest.raises(OptionError, match=r"needs 99 .* among 98\. .* max_novelty=0.989\."):
        edgeuq.load(bundle).score(far, max_novelty=0.99)
    fit_novelty(readings(300, 1), bundle, holdout=(held_out := readings(99, 2)[0]))
    deferred = edgeuq.load(bundle).score(np.vstack([held_out, far]), max_novelty=0.99).defer
    assert deferred[-1] and deferred[:-1].sum() <= 1


def test_a_limit_on_errors_needs_the_novelty_of_its_own_rows(deciding_bundle, copy_of):
    fit_novelty(readings(500, 9), bundle := copy_of(deciding_bundle), holdout=readings(200, 10))
    model, rows = edgeuq.load(bundle), np.zeros((1, 4))
    assert not model.score(rows, max_novelty=0.99, max_miss={"fault": 0.2}).defer[0]
    with pytest.raises(OptionError, match=r"no thresholds for novelty .* edgeuq calibrate"):
        model.score(rows, max_novelty=0.99, max_error=0.1)


def test_an_earlier_releases_calibration_keeps_its_meaning_and_bounds_no_misses():
    model = edgeuq.load(TEXT)
    scores = model.score(["a fine film"], method="mc")
    assert scores.mutual_information == pytest.approx(scores.entropy - scores.expected_entropy)
    with pytest.raises(OptionError, match=r"lacks what .* edgeuq calibrate DATA"):
        model.score(["a fine film"], max_miss={model.labels[0]: 0.2})


def test_chances_that_outlive_their_calibration_are_not_used(deciding_bundle, copy_of):
    folder = copy_of(deciding_bundle)
    before = open_bundle(folder)
    kept = [(part, before.read(part.file)) for part in parts_of(before, "chances")]
    calibrate(readings(4000, 8), folder)
    store_parts(
        open_bundle(folder), kept, None, False, None
    )  # as the first release would leave them
    with pytest.raises(OptionError, match="Calibrate again"):
        edgeuq.load(folder).score(np.zeros((1, 4)), max_miss={"fault": 0.2})
    (folder / kept[0][0].file).write_bytes(bytes(len(kept[0][1])))
    with pytest.raises(BundleError, match="checksum"):
        edgeuq.load(folder).score(np.zeros((1, 4)), max_miss={"fault": 0.2})


def test_a_weaker_calibration_says_what_it_lost_and_a_stronger_one_nothing(
    deciding_bundle, copy_of
):
    bundle = copy_of(deciding_bundle)
    with pytest.warns(EdgeuqWarning) as caught:
        calibrate(readings(1000, 7), bundle, method="softmax", per_class=True, sets="aps")
    (said,) = (str(each.message) for each in caught if "weaker than" in str(each.message))
    for loss in (
        "no longer move predictions",
        "`coverage` now reaches 0.999,",
        "`max_error` now goes down",
    ):
        assert loss in said
    assert "`max_miss` for " in said

    options = {"method": "softmax", "calibrator": "bias"}
    with pytest.warns(EdgeuqWarning, match="no longer holds for each class.* can now be empty"):
        calibrate(readings(1000, 7), bundle, **options)
    with catch_warnings(action="error", category=EdgeuqWarning):
        calibrate(readings(8000, 5), bundle, **options)


def test_calibration_leaves_mutual_information_and_mixes_no_useless_novelty(deciding_bundle):
    model, (rows, truth) = edgeuq.load(deciding_bundle), readings(3000, 3)
    raw, scores = (model.score(rows, method="mc", raw=each) for each in (True, False))
    assert np.array_equal(scores.mutual_information, raw.mutual_information)
    assert not np.allclose(scores.expected_entropy, raw.expected_entropy, atol=0.01)
    wrong = (scores.prediction == "fault") != truth
    assert auroc(scores.hybrid, wrong) > auroc(raw.hybrid, wrong)


def test_novelty_is_mixed_in_only_where_it_finds_errors():
    rng = np.random.default_rng(0)
    doubt, novelty, chance = rng.random((3, 2000))
    assert choose_novelty_share(doubt, novelty, chance < doubt**4) == 0
    assert choose_novelty_share(doubt, novelty, chance < ((doubt + novelty) / 2) ** 4) == 0.5
    assert choose_novelty_share(doubt, novelty, novelty > 0.998) == 0  # too few to tell


def test_top_classes_shortens_the_probabilities_and_nothing_else(run_cli):
    def scored(*flags):
        done = run_cli("score", "-b", TEXT, "--coverage", 0.9, *flags, input="\n".join(texts))
        return [json.loads(line) for line in done.stdout.splitlines()]

    texts, model = ["a fine film", "dull and long", "it ends well"], edgeuq.load(TEXT)
    for whole, short in zip(scored(), scored("--top-classes", 2), strict=True):
        likeliest = sorted(whole.pop("probabilities").items(), key=lambda item: -item[1])
        assert list(short.pop("probabilities").items()) == likeliest[:2] and short == whole
    scores = model.score(texts, coverage=0.9, top_classes=2)
    assert scores.probabilities.shape == (3, 3)
    for records in (scores.records(), model.score(texts, coverage=0.9).records(top_classes=2)):
        assert json.dumps(records) == json.dumps(scored("--top-classes", 2))
    assert len(scored("--top-classes", 9)[0]["probabilities"]) == 3


@pytest.mark.parametrize("flags", [("-o", "a.csv"), ("--format", "csv"), ("--format", "table")])
def test_only_json_lines_take_top_classes(run_cli, tmp_path, flags):
    done = run_cli("score", "-b", TEXT, "--text", "fine", "--top-classes", 1, *flags)
    assert done.exit_code == 1 and "Write .jsonl" in done.stderr and not any(tmp_path.iterdir())
