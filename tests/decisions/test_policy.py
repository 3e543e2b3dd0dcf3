"""A policy is stored once, and every way of scoring starts from it."""

import json
import pickle
import shutil
from urllib.parse import parse_qsl

import numpy as np
import pytest

import edgeuq
from edgeuq import OptionError
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.monitor import Monitor
from tests.blobs import blobs, leaning_texts
from tests.stored_bundles import TEXT

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
ROWS = blobs(300, 5)[0]
OPTIONS = {
    "method": "mc",
    "k": 7,
    "measure": "entropy",
    "coverage": 0.9,
    "keep_top": True,
    "max_error": 0.15,
    "max_miss": {"b": 0.2},
    "max_novelty": 0.95,
}


@pytest.fixture(scope="module")
def stored(mlp_bundle, tmp_path_factory):
    """The same calibration, without a policy and with one."""
    folder = tmp_path_factory.mktemp("policy")
    plain = shutil.copytree(mlp_bundle, folder / "plain.edgeuq")
    fit_novelty(blobs(400, 1), plain)
    calibrate(blobs(900, 2), plain, k=7)
    calibrate(blobs(900, 2), plain, output=folder / "policy.edgeuq", **OPTIONS)
    return plain, folder / "policy.edgeuq"


@pytest.fixture
def bundle(stored, copy_of):
    return copy_of(stored[1])


def assert_same(found, expected):
    assert list(found.fields()) == list(expected.fields())
    for name, values in expected.fields().items():
        assert getattr(found, name).tolist() == values.tolist()


def test_it_applies_unasked_and_an_option_replaces_one_setting(stored):
    plain, model = map(edgeuq.load, stored)
    assert_same(model.score(ROWS), plain.score(ROWS, **OPTIONS))
    for change in ({"max_error": 0.2}, {"method": "softmax"}, {"keep_top": False}):
        assert_same(model.score(ROWS, **change), plain.score(ROWS, **OPTIONS | change))
    assert_same(model.score(ROWS, policy=False), plain.score(ROWS))
    stays = {name: OPTIONS[name] for name in ("method", "k", "measure", "max_novelty")}
    assert_same(model.score(ROWS, raw=True), plain.score(ROWS, raw=True, **stays))
    with pytest.raises(OptionError, match=r"not calibrated.*policy=False"):
        model.score(ROWS, k=9)


def test_results_say_what_gave_them_and_without_a_policy_are_as_they_were(stored, run_cli):
    np.save("rows.npy", ROWS)
    model, flags = edgeuq.load(stored[1]), ("score", "rows.npy", "-b", stored[1])
    written = [json.loads(line) for line in run_cli(*flags).stdout.splitlines()]
    assert written == model.score(ROWS).records() and written[0]["version"] == model.version
    assert dict(parse_qsl(written[0]["policy"])) == {
        **{"method": "mc", "k": "7", "measure": "entropy", "coverage": "0.9", "keep_top": "true"},
        **{"max_error": "0.15", "max_miss.b": "0.2", "max_novelty": "0.95"},
    }
    dropped = json.loads(run_cli(*flags, "--no-policy").stdout.splitlines()[0])
    assert dropped["policy"] == "method=softmax" and "defer" not in dropped
    assert run_cli(*flags, "--format", "csv").stdout.split("\n")[0].endswith(",version,policy")
    assert not {"version", "policy"} & edgeuq.load(stored[0]).score(ROWS).records()[0].keys()


def test_the_monitor_needs_no_flag(stored):
    rows, labels = blobs(3000, 6)
    scores = edgeuq.load(stored[1]).score(rows)
    assert not Monitor(stored[1]).update(scores, labels)
    assert "max-error" in {each.what for each in Monitor(stored[1]).update(scores, labels[::-1])}


def test_info_opens_with_what_it_is_and_promises(stored, run_cli):
    lines = [" ".join(line.split()) for line in run_cli("info", stored[1]).stdout.splitlines()]
    model = edgeuq.load(stored[1])
    assert lines[1] == f"version {model.version}" and lines[2].startswith("source")
    assert lines[3].startswith("calibrated on 20") and "900 rows" in lines[3]
    said = " ".join(lines[4:8])
    assert model.promise in said and "at most 15% of accepted answers are wrong" in said
    expected = float(said.partition("expect to defer ")[2].partition("%")[0]) / 100
    assert expected == pytest.approx(model.score(blobs(900, 2)[0]).defer.mean(), abs=0.02)
    assert edgeuq.load(stored[0]).promise is None


def test_a_later_calibration_keeps_it_changes_one_setting_or_drops_it(bundle):
    before = open_bundle(bundle).manifest.policy
    calibrate(blobs(1200, 3), bundle)
    assert open_bundle(bundle).manifest.policy == before
    calibrate(blobs(1200, 3), bundle, output=bundle.with_name("same"), **OPTIONS)
    assert_same(edgeuq.load(bundle).score(ROWS), edgeuq.load(bundle.with_name("same")).score(ROWS))
    calibrate(blobs(1200, 3), bundle, max_error=0.2, per_class=True)
    calibrate(blobs(1200, 4), bundle)
    policy = open_bundle(bundle).manifest.policy
    assert (policy.max_error, policy.method, policy.max_miss) == (0.2, "mc", {"b": 0.2})
    assert "within each class" in edgeuq.load(bundle).promise
    calibrate(blobs(1200, 3), bundle, policy=False, coverage=0.8)
    assert edgeuq.load(bundle).score(ROWS).policy == "method=softmax&coverage=0.8"
    calibrate(blobs(1200, 3), bundle, policy=False)
    assert open_bundle(bundle).manifest.policy is None


@pytest.mark.parametrize("in_a_copy", [False, True])
def test_nothing_may_leave_a_policy_that_cannot_be_kept(bundle, in_a_copy):
    rows, labels = blobs(900, 3)
    noisy = np.where(np.arange(900) % 3, labels, (labels + 1) % 3)
    version, output = open_bundle(bundle).version, bundle.with_name("copy") if in_a_copy else None
    for change in (
        lambda: calibrate((rows, noisy), bundle, output=output, force=True),
        lambda: calibrate((rows, labels), bundle, output=output, max_error=0.001),
        lambda: fit_novelty(blobs(400, 9), bundle, output=output),
    ):
        with pytest.raises(OptionError, match="Nothing was stored"):
            change()
        assert open_bundle(bundle).version == version and not bundle.with_name("copy").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0.2, "method": ["mc", "softmax"]}, "for one method"),
        ({"measure": "entropy"}, "only as part of a policy"),
        ({"max_width": 3, "coverage": 0.9}, "no interval"),
        ({"max_error": 0.2, "dropout_rate": 0.3}, "runs with dropout off"),
    ],
)
def test_what_cannot_be_a_policy_is_refused(stored, options, message):
    with pytest.raises(OptionError, match=message):
        calibrate(blobs(300, 2), stored[0], **options)


def test_early_exit_is_part_of_it(copy_of):
    bundle, texts = copy_of(TEXT), leaning_texts(300, 71)[0]
    labels = edgeuq.load(bundle).score(texts).prediction
    calibrate((texts, labels), bundle, early_exit=True, max_error=0.3, force=True)
    model = edgeuq.load(bundle)
    assert hasattr(model.score(texts), "exit") and not hasattr(
        model.score(texts, policy=False), "exit"
    )
    calibrate((texts, labels), bundle, early_exit=False, force=True)
    assert not hasattr(edgeuq.load(bundle, early_exit=False).score(texts), "exit")
    assert open_bundle(bundle).manifest.policy.early_exit


@pytest.mark.parametrize("other", [{"seed": 1}, {"dropout_rate": 0.05}])
def test_options_that_its_method_ignores_leave_a_policys_sets_as_they_are(
    mlp_bundle, copy_of, other
):
    calibrate(blobs(900, 2), own := copy_of(mlp_bundle), coverage=0.9, sets="aps", per_class=True)
    before = edgeuq.load(own).score(ROWS).set
    calibrate(blobs(900, 2), own, **other)
    np.testing.assert_array_equal(edgeuq.load(own).score(ROWS).set, before)


@pytest.mark.parametrize("calibrator", ["auto", "temperature", "bias"])
def test_a_row_alone_gets_all_that_it_gets_in_a_batch(mlp_bundle, copy_of, calibrator):
    calibrate(blobs(900, 2), own := copy_of(mlp_bundle), calibrator=calibrator, max_error=0.3)
    model, rows = edgeuq.load(own), ROWS[:60].astype(np.float32)
    together = model.score(rows).fields()
    assert 0 < together["defer"].sum() < len(rows)
    for keep in (lambda scores: scores, lambda scores: pickle.loads(pickle.dumps(scores))):
        alone = [keep(model.score(row[None])) for row in rows]
        assert [each.prediction[0] for each in alone] == together["prediction"].tolist()
        for name, expected in together.items():
            found = np.concatenate([each.fields()[name] for each in alone])
            is_number = expected.dtype.kind == "f"
            assert (
                found == pytest.approx(expected, abs=1e-4)
                if is_number
                else (found == expected).all()
            )
