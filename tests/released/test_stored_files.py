"""Bundles and results files that a release wrote. They are never written again."""

import dataclasses
import json

import pytest

import edgeuq
from edgeuq.bench import read_results, report
from edgeuq.calibration import calibrate
from edgeuq.pack import pack
from tests.blobs import leaning_texts
from tests.released.cases import CASES, HERE, assert_stored_fields

FOLDERS = sorted(HERE.glob("format-*"))
BUNDLE_CASES = {
    f"{folder.name}-{number}": (folder, case)
    for folder in FOLDERS
    for number, case in enumerate((case for own, case in CASES if own == folder), 1)
}


@pytest.mark.filterwarnings("ignore:.*read in that order")
@pytest.mark.parametrize(("folder", "case"), BUNDLE_CASES.values(), ids=BUNDLE_CASES)
def test_a_bundle_gives_the_scores_that_it_gave(folder, case, monkeypatch):
    monkeypatch.chdir(folder)
    model = edgeuq.load(case["bundle"], device="cpu", **case["load"])
    assert_stored_fields(model.score(case["rows"], **case["score"]).fields(), case)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
class TestEachFormat:
    def test_every_bundle_is_whole(self, folder, run_cli):
        runs = [run_cli("info", "--verify", "-b", each) for each in folder.glob("*.edgeuq")]
        assert {(each.exit_code, each.stderr) for each in runs} == {(0, "")}

    @pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
    def test_a_new_fit_lifts_the_manifest_and_leaves_the_other_fits_as_they_were(
        self, folder, copy_of
    ):
        calibrate(
            leaning_texts(100, 7), bundle := copy_of(folder / "text.edgeuq"), method="mc", k=7
        )
        assert json.loads((bundle / "manifest.json").read_text())["format_version"] == 3
        for case in (case for own, case in CASES if (own, case["bundle"]) == (folder, bundle.name)):
            model = edgeuq.load(bundle, device="cpu", **case["load"])
            assert_stored_fields(model.score(case["rows"], **case["score"]).fields(), case)

    @pytest.mark.filterwarnings("ignore:.*is weaker than")
    def test_a_bundle_takes_a_new_fit_and_can_be_packed(self, folder, copy_of, tmp_path):
        calibrate(leaning_texts(100, 7), bundle := copy_of(folder / "text.edgeuq"), k=3)
        assert pack(tmp_path / "m.onnx", bundle, method="mc", k=3, coverage=0.9).calibrated

    def test_results_open_whole_and_are_drawn(self, folder, tmp_path):
        paths = sorted(folder.glob("*-results.json"))
        for path in paths:
            stored = json.loads(path.read_text())
            del stored["format_version"]
            assert_holds(dataclasses.asdict(read_results(path)), stored)
        with pytest.warns(edgeuq.EdgeuqWarning, match="different"):
            report(paths, tmp_path / "report.html")
        assert "RMSE" in (tmp_path / "report.html").read_text()


def test_a_novelty_fit_of_format_1_knows_how_many_rows_it_ranked_among():
    model = edgeuq.load(HERE / "format-1/text.edgeuq")  # it held out a fifth of 300 rows
    with pytest.raises(edgeuq.OptionError, match=r"ranked among 60\."):
        model.score(["a fine film"], max_novelty=0.999)


def assert_holds(found, stored):
    """A later release may add fields, but loses none."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_holds(found[name], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored
