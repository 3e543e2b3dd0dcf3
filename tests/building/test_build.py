"""`edgeuq build`, on tiny models that are made to try every variant."""

import io
import json
import re
import warnings
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn

import edgeuq
from edgeuq import OptionError
from edgeuq.building import search, workshop
from edgeuq.building.prices import PRICES, Yardstick
from edgeuq.bundle import open_bundle
from edgeuq.pack import pack
from edgeuq.uncertainty.options import ScoreOptions
from tests.blobs import blobs
from tests.hurrying import hurry
from tests.models import trained_mlp
from tests.pack.reader import assert_same_fields, run_packed
from tests.serve.conftest import serving  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
LABELS = ["a", "b", "c"]


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        patch.setattr(search, "devices", lambda: edgeuq.devices()[:1])
        yield


def as_if_large(patch):
    """The clock says that each step halves the time, so that the choice is not left to chance."""

    def milliseconds(plans, sample):
        manifests = [plan.bundle.manifest for plan in plans]
        steps = [(each.precision == "int8") + ("shrink" in each.checks) for each in manifests]
        return [0.5**count for count in steps]

    patch.setattr(search, "_LEAST_MS_FOR_INT8", 0)
    patch.setattr(search, "_LEAST_MS_TO_TRAIN", 0)
    patch.setattr(search, "_row_milliseconds", milliseconds)
    patch.setattr("edgeuq.export.shrinking.pipeline._STEPS", (40, 40))


def wide_mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 32)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
    rows, classes = map(torch.tensor, blobs(2000, 9))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(rows), classes).backward()
        optimiser.step()
    return model.eval()


def build(model, output, **options):
    given = {"labelled": blobs(900, 2), "train": blobs(600, 1), "max_error": 0.15, "labels": LABELS}
    return edgeuq.build(model, output, **given | options)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A build that was interrupted once its int8 was finished, and the exports of each run."""
    output, exports, export = tmp_path_factory.mktemp("built") / "m.edgeuq", [], workshop.export

    def counted(*arguments, **options):
        exports.append((options.get("precision"), options.get("shrink")))
        if len(exports) == 3:
            raise KeyboardInterrupt
        return export(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        as_if_large(patch)
        patch.setattr(workshop, "export", counted)
        with pytest.raises(KeyboardInterrupt):
            build(model := wide_mlp(), output)
        assert not output.exists()
        return model, build(model, output), exports


def test_it_keeps_the_fastest_and_that_defers_unasked_within_the_limit(searched):
    result = searched[1]
    (chosen,) = [each for each in result.variants if each.is_chosen]
    assert chosen.name == "int8, shrunk 6 times" and len(result.variants) == 6
    rows, classes = blobs(5000, 3)
    scores = edgeuq.load(result.path).score(rows)
    assert np.mean((scores.prediction != np.array(LABELS)[classes])[~scores.defer]) <= 0.15
    assert scores.defer.mean() == pytest.approx(result.deferred, abs=0.04)
    assert hasattr(scores, "novelty") and "15% of accepted answers" in result.promise
    assert any(
        "Early exit" in reason and "no repeated blocks" in reason for reason in result.left_out
    )
    assert sorted(each.name for each in result.path.parent.glob("*")) == ["m.edgeuq", "m.html"]
    assert f"chosen: {1 - result.deferred:.0%}"[:-1] in result.report.read_text()


def test_finished_work_outlasts_an_interruption(searched):
    assert searched[2] == [(None, None), ("int8", None), ("int8", 6), (None, None), ("int8", 6)]


def test_a_pack_needs_no_flag_either(searched, tmp_path):
    rows, bundle = blobs(200, 4)[0], searched[1].path
    packed = pack(tmp_path / "m.onnx", bundle)
    found = run_packed(packed.path, rows)
    assert_same_fields(found, edgeuq.load(bundle).score(rows), 1e-3)
    assert json.loads(packed.settings_path.read_text())["version"] == edgeuq.load(bundle).version


def test_nor_does_a_server_and_all_three_agree(searched, serving, run_cli):  # noqa: F811
    rows, bundle = blobs(200, 4)[0], searched[1].path
    np.save("rows.npy", rows)
    printed = run_cli("score", "rows.npy", "-b", bundle).stdout
    scored = pd.read_json(io.StringIO(printed), lines=True, dtype=False)
    served = pd.DataFrame(serving(bundle).results(rows.tolist()))
    assert 0 < served["defer"].sum() < len(rows)
    flat = [each.drop(columns="probabilities") for each in (served, scored)]
    pd.testing.assert_frame_equal(*flat, atol=1e-5)


def test_like_repeats_the_choices_and_the_policy_with_no_search(searched, tmp_path, monkeypatch):
    as_if_large(monkeypatch)
    model, earlier, _ = searched
    result = build(model, tmp_path / "new.edgeuq", like=earlier.path, max_error=None, coverage=0.9)
    assert [each.name for each in result.variants] == ["int8, shrunk 6 times"]
    policy = open_bundle(result.path).manifest.policy
    assert (policy.max_error, policy.coverage) == (0.15, 0.9)


def test_a_variant_that_defers_too_much_or_fails_is_passed_over(searched, tmp_path, monkeypatch):
    as_if_large(monkeypatch)
    export = workshop.export

    def spoilt(source, **options):
        if options.pop("shrink", None) == 2.5:
            raise MemoryError("no room")
        if "Shrunk" in options["on_progress"].args[0].title():
            source = wide_mlp()
            source[-1].weight.data += 0.5 * torch.randn(3, 32)
        return export(source, **options)

    monkeypatch.setattr(workshop, "export", spoilt)
    result = build(searched[0], tmp_path / "m.edgeuq", method="softmax")
    assert [(each.name, each.is_affordable) for each in result.variants if not each.is_chosen] == [
        ("fp32", True),
        ("int8, shrunk 6 times", False),
    ]
    assert "int8, shrunk 2.5 times: no room." in result.left_out


def test_rows_that_do_not_support_the_limit_store_nothing(tmp_path):
    with pytest.raises(OptionError, match=r"Nothing was stored.*nearest that they support.*rows"):
        build(trained_mlp(), tmp_path / "m.edgeuq", max_error=0.01)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": None}, "Say what the bundle is to promise"),
        ({"train": None, "max_novelty": 0.99}, "Add `train`"),
        ({"precision": "int8"}, "takes no `precision`"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        build("no such model", tmp_path / "m.edgeuq", **options)


def test_the_command_takes_a_table_with_groups_and_says_what_it_left_out(run_cli):
    def table(rows, seed):
        numbers, classes = blobs(rows, seed)
        frame = pd.DataFrame(numbers, columns=list("wxyz"))
        return frame.assign(label=np.array(LABELS)[classes], site=np.arange(rows) // 3)

    train = table(600, 1)
    joblib.dump(
        HistGradientBoostingClassifier(max_iter=15).fit(train[list("wxyz")], train.label),
        "m.joblib",
    )
    table(1200, 2).to_csv("v.csv", index=False)
    flags = ("--labelled", "v.csv", "--group-column", "site", "--max-error", 0.2, "--trust-pickle")
    done = run_cli("build", "m.joblib", *flags)
    assert done.exit_code == 0, done.stderr
    said = " ".join(done.stdout.split())
    assert "Novelty: It is fitted to training rows. Add --train." in said and "chosen" in said
    assert "in 400 groups" in run_cli("info").stdout and len(done.stdout.splitlines()) < 24
    assert "defer" in json.loads(run_cli("score", "v.csv").stdout.splitlines()[0])


def test_a_limit_on_width_gets_a_method_whose_widths_vary(tmp_path):
    def rows(count, seed):
        rng = np.random.default_rng(seed)
        inputs = rng.uniform(-1, 1, (count, 4)).astype(np.float32)
        return inputs, inputs[:, 0] + rng.normal(0, 0.05 + 0.5 * (inputs[:, 1] > 0))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    limits = {
        "coverage": 0.9,
        "max_width": 1,
        "max_error": None,
        "labels": None,
        "output_kind": "value",
    }
    result = build(
        model, tmp_path / "m.edgeuq", labelled=rows(800, 2), train=rows(1500, 1), **limits
    )
    inputs, truth = rows(4000, 3)
    scores = edgeuq.load(result.path).score(inputs)
    held = ((scores.lower <= truth) & (truth <= scores.upper))[~scores.defer]
    assert result.variants[0].method == "gaussian" and 0.3 < result.deferred < 0.6
    assert held.mean() == pytest.approx(0.9, abs=0.04) and result.report.exists()


def test_training_rows_with_a_gap_in_their_labels_still_give_novelty(tmp_path):
    rows, classes = blobs(600, 1)
    frame = pd.DataFrame(rows).add_prefix("x").assign(label=[None, *np.array(LABELS)[classes[1:]]])
    frame.to_csv(tmp_path / "train.csv", index=False)
    options = {"train": tmp_path / "train.csv", "max_novelty": 0.99, "method": "plain"}
    options |= {"max_error": None}
    result = build(trained_mlp(), tmp_path / "m.edgeuq", **options)
    assert edgeuq.load(result.path).score(rows[:1] + 100).defer_reason == ["novel"]


def test_a_variants_price_allows_for_the_margin_that_few_labels_need():
    """It errs on 4.5% of rows: within a limit of 5%, but not as 900 labels must show it."""
    sure, options = np.tile([1.0, 0], (1000, 1)), ScoreOptions(max_error=0.05)
    variant = SimpleNamespace(
        labels=("a", "b"),
        probabilities=sure,
        prediction=np.repeat(["a", "b"], [955, 45]),
        uncertainty=np.arange(1000),
    )
    original = SimpleNamespace(probabilities=sure)
    many, few = (
        PRICES["classification"](variant, Yardstick(original, options, n)) for n in (90_000, 900)
    )
    passes = [
        n for n in range(956, 1000) if binom.cdf(0.9 * (n - 955), round(0.9 * n), 0.05) <= 0.1
    ]
    assert many == 0 and few == pytest.approx(1 - max(passes) / 1000, abs=0.0015)


def test_training_rows_among_the_labelled_are_left_out_from_the_first_check(tmp_path):
    train, model = blobs(600, 1), trained_mlp()
    mixed = tuple(
        np.concatenate([new, seen]) for new, seen in zip(blobs(300, 2), train, strict=True)
    )
    with pytest.raises(OptionError, match="Left out 600 of the 900 rows") as refusal:
        build(model, tmp_path / "m.edgeuq", labelled=mixed, max_error=0.02)
    nearest = float(re.search(r"max_error=([\d.]*\d)", str(refusal.value))[1])
    assert build(model, tmp_path / "m.edgeuq", labelled=mixed, max_error=nearest).path.exists()
