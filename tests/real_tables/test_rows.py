"""Categories and gaps from every kind of file and value, and what is done with unknown ones."""

import json
import shutil
import subprocess

import numpy as np
import pyarrow
import pytest

import edgeuq
from edgeuq import EdgeuqWarning, ReadOptions, RowError
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.monitor import Monitor
from edgeuq.pack import pack
from edgeuq.scoring import score
from tests.pack.reader import assert_same_fields, run_packed
from tests.pack.web import WEB, assert_same_outputs, tensors
from tests.real_tables.machines import FAILS, NEW, NEW_FAILS, TRAIN, as_categories, machines
from tests.serve.client import nearly
from tests.serve.conftest import serving  # noqa: F401

ROWS = NEW[:60]
STRANGE = ROWS.assign(kind=ROWS["kind"].mask(ROWS.index % 20 == 3, "kiln"))
STRANGE.loc[7, "site"] = 999
UNSEEN = [3, 7, 23, 43]


def records(rows):
    return json.loads(rows.to_json(orient="records"))


def expected_of(fitted, rows):
    model, example = fitted
    return model.predict_proba(as_categories(rows, TRAIN) if example is not TRAIN else rows)


def json_lines(rows):
    return lambda path: path.write_text("".join(json.dumps(row) + "\n" for row in rows))


FILES = {
    "a.csv": lambda path: ROWS.to_csv(path, index=False),
    "r.csv": lambda path: ROWS.iloc[:, ::-1].to_csv(path, na_rep="NA"),
    "german.csv": lambda path: ROWS.astype({"site": float}).to_csv(path, sep=";", decimal=","),
    "uci.csv": lambda path: ROWS.to_csv(path, index=False, header=False, na_rep="?"),
    "padded.tsv": lambda path: ROWS.assign(fuel=ROWS["fuel"] + " ").to_csv(path, sep="\t"),
    "a.parquet": lambda path: as_categories(ROWS).to_parquet(path),
    "a.xlsx": lambda path: ROWS.to_excel(path, index=False),
    "a.json": lambda path: ROWS.to_json(path, orient="records"),
    "lists.jsonl": json_lines([list(row.values()) for row in records(ROWS)]),
    "spark.jsonl": json_lines(
        [{k: v for k, v in r.items() if v is not None} for r in records(ROWS)]
    ),
    "a.npy": lambda path: np.save(path, ROWS.to_numpy().astype(str)),
    "a.npz": lambda path: np.savez(path, **{n: np.array(ROWS[n].tolist()) for n in ROWS}),
}
VALUES = {
    "a frame": ROWS,
    "nullable": ROWS.convert_dtypes(),
    "categories": as_categories(ROWS),
    "records": records(ROWS),
    "columns": ROWS.to_dict("list"),
    "lists": ROWS.to_numpy().tolist(),
    "objects": ROWS.to_numpy(),
    "arrow": pyarrow.Table.from_pandas(ROWS),
}


def test_every_file_gives_the_librarys_results(bundle, fitted, tmp_path):
    for name, write in FILES.items():
        write(tmp_path / name)
        score(tmp_path / name, bundle, output=tmp_path / "results.jsonl")
        lines = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
        found = [list(line["probabilities"].values()) for line in lines]
        np.testing.assert_allclose(found, expected_of(fitted, ROWS), atol=1e-5, err_msg=name)


def test_every_python_value_gives_them_also_a_row_at_a_time(bundle, fitted):
    model, expected = edgeuq.load(bundle), expected_of(fitted, ROWS)
    for name, values in VALUES.items():
        np.testing.assert_allclose(
            model.score(values).probabilities, expected, atol=1e-5, err_msg=name
        )
    for at, record in enumerate(records(ROWS)):
        for row in (record, [record], ROWS[at : at + 1], ROWS.iloc[at], list(record.values())):
            np.testing.assert_allclose(model.score(row).probabilities[0], expected[at], atol=1e-5)
    np.testing.assert_allclose(model.score(model.encode(ROWS)).probabilities, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"load": "heavy"}, "'heavy' is not a finite number"),
        ({"load": np.inf}, "'inf' is not a finite"),
        ({"load": 1e39}, "too large"),
        ({"kind": ["pump"]}, "never saw|is no category"),
        ({"kind": "Pump"}, "never saw its category in column 'kind'. Write one of"),
        ({"kind": 0}, "never saw its category"),
        ({"site": 0}, "never saw its category in column 'site'"),
    ],
)
def test_a_bad_cell_is_no_gap_and_a_number_is_no_code(change, message, bundle):
    good = records(ROWS)[0]
    for rows in ([good | change], [good, good | change], [list((good | change).values())]):
        with pytest.raises(RowError, match=f"Row {len(rows)}: .*({message})"):
            edgeuq.load(bundle).score(rows)


def test_what_is_no_row_or_has_a_misspelt_key_is_not_taken_for_gaps(bundle):
    model, good = edgeuq.load(bundle), records(ROWS)[0]
    assert list(model.score([good, None, {}], on_error="skip").errors) == [1, 2]
    misspelt = {name.replace("hours", "Hours"): cell for name, cell in good.items()}
    with pytest.raises(RowError, match="Several columns are named 'hours'"):
        model.score([good, misspelt])
    with pytest.raises(RowError, match="no column for the model's features 'hours'"):
        model.score(ROWS.drop(columns="hours"))


def test_an_unseen_category_is_a_bad_row_until_a_result_can_say_novel(bundle, tmp_path):
    assert list(edgeuq.load(bundle).score(STRANGE, on_error="skip").errors) == UNSEEN
    with pytest.raises(RowError, match="Row 4: the model never saw"):
        edgeuq.load(bundle).encode(STRANGE)
    marked = run_packed(pack(tmp_path / "raw.onnx", bundle).path, STRANGE)["confidence"]
    assert np.flatnonzero(np.isnan(marked)).tolist() == UNSEEN

    with pytest.warns(EdgeuqWarning, match="Left out 1 of the rows .* Row 8: the model never saw"):
        (fit,) = calibrate(
            (NEW.assign(site=NEW["site"].mask(NEW.index == 7, 9)), NEW_FAILS), bundle
        )
    assert fit.threshold_rows == len(NEW) - 1
    with pytest.raises(RowError, match="never saw its category in column 'fuel'"):
        calibrate((NEW.assign(fuel=NEW["fuel"].str.upper()), NEW_FAILS), bundle)
    scores = edgeuq.load(bundle).score(STRANGE, max_error=0.05)
    assert np.flatnonzero(scores.defer_reason == "novel").tolist() == UNSEEN
    assert scores.defer[UNSEEN].all()
    packed = pack(tmp_path / "m.onnx", bundle, max_error=0.05).path
    assert_same_fields(run_packed(packed, STRANGE), scores)
    assert Monitor(bundle, max_error=0.05).update(scores) == []


@pytest.fixture
def guarded(bundle):
    fit_novelty((TRAIN, FAILS), bundle, holdout=NEW)
    calibrate((NEW, NEW_FAILS), bundle)
    return bundle


def test_novelty_sees_each_kind_of_fault_and_little_else(guarded):
    model, rows = edgeuq.load(guarded), machines(4000, 2)[0]
    assert 0.003 < model.score(rows, max_novelty=0.99).defer.mean() < 0.02
    known = rows[rows["kind"].notna()]
    faults = {
        "impossible": rows.assign(load=400),
        "unseen": rows.assign(fuel="steam"),
        "a mix": known.assign(fuel=known["fuel"].map({"grid": "diesel", "diesel": "grid"})),
        "gone": rows.assign(load=np.nan),
    }
    for name, each in faults.items():
        assert (model.score(each, max_novelty=0.99).defer_reason == "novel").all(), name
    assert (model.score(STRANGE).novelty[UNSEEN] == 1).all()


def test_a_pack_gives_the_same_here_and_in_a_browsers_runtime(guarded, tmp_path):
    limits = {"max_novelty": 0.99, "max_error": 0.05, "coverage": 0.9}
    rows = STRANGE.assign(load=STRANGE["load"].mask(STRANGE.index % 9 == 1))
    scores, path = (
        edgeuq.load(guarded).score(rows, **limits),
        pack(tmp_path / "m.onnx", guarded, **limits).path,
    )
    assert_same_fields(run_packed(path, rows), scores, 1e-4)
    assert run_packed(path, ROWS.assign(load=np.inf))["defer"].all()
    if not (shutil.which("node") and (WEB / "node_modules").is_dir()):
        pytest.skip("needs Node.js, and `npm ci` in export/web")
    job = json.dumps([{"url": str(path), "feed": tensors(path, rows)}]).replace("NaN", '"NaN"')
    node = ["node", "--liftoff-only", WEB / "run.js"]
    done = subprocess.run(node, input=job, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert_same_outputs(json.loads(done.stdout)[0], scores)


def test_the_monitor_sees_a_column_go_missing_and_the_bench_runs(guarded):
    model, monitor, rows = edgeuq.load(guarded), Monitor(guarded), machines(1500, 3)[0]
    assert monitor.update(model.score(rows)) == []
    alarms = monitor.update(model.score(rows[:100].assign(load=None)))
    assert "novelty" in {alarm.what for alarm in alarms}
    results = bench((rows[:300], np.zeros(300, int)), guarded, ood=rows[:50].assign(fuel="steam"))
    quality = results.runs[0].methods[0].calibrated
    assert quality.measures["novelty"].metrics["ood_auroc"].value == 1
    assert bench(None, guarded).runs[0].methods[0].latency.mean_ms > 0


def test_the_server_takes_records_lists_and_a_tensor_of_texts(bundle, serving):  # noqa: F811
    client = serving(bundle, reading=ReadOptions(on_error="skip"))
    expected = edgeuq.load(bundle).score(STRANGE, on_error="skip").records()
    assert client.results(records(STRANGE)) == nearly(expected)
    assert client.results([list(row.values()) for row in records(STRANGE)]) == nearly(expected)
    (layout,) = client.ask(f"/v2/models/{bundle.stem}")[1]["inputs"]
    assert (layout["datatype"], layout["shape"]) == ("BYTES", [-1, 5])
    cells = ROWS.astype(str).fillna("").to_numpy().tolist()
    tensor = layout | {"shape": [len(ROWS), 5], "data": cells}
    asked = {"inputs": [tensor], "outputs": [{"name": "confidence"}]}
    found = client.ask(f"/v2/models/{bundle.stem}/infer", asked)[1]["outputs"][0]["data"]
    np.testing.assert_allclose(found, edgeuq.load(bundle).score(ROWS).confidence)
