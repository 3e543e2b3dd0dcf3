"""Boosted trees and pipelines, live and as ONNX files, against their own libraries."""

import pickle
from pathlib import Path

import catboost
import joblib
import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import pytest
import torch
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning, RowError
from edgeuq.export import export, one_model
from tests.real_tables.machines import FAILS, NEW, NUMBERS, TEXTS, TRAIN, as_categories, encoded

pytestmark = pytest.mark.filterwarnings("ignore")
XGB = {"n_estimators": 15, "n_jobs": 1}
LGB = {**XGB, "verbose": -1}
CAT = {"iterations": 15, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
IMPUTING = {
    "texts": make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(drop="first")),
    "numbers": make_pipeline(SimpleImputer(), StandardScaler()),
}


def own_categories(rows):
    return as_categories(rows, TRAIN)


def numbers(rows):
    return rows[NUMBERS].to_numpy(np.float32)


def with_none(rows):
    return rows.astype({"kind": object}).assign(
        kind=lambda r: r["kind"].where(r["kind"].notna(), None)
    )


def loaded(source, folder, **options):
    return edgeuq.load(export(source, folder / "m.edgeuq", force=True, **options).path)


def saved(graph, folder):
    onnx.save(graph, folder / "m.onnx")
    return folder / "m.onnx"


LIVE = {
    "xgboost": (xgboost.XGBClassifier(enable_categorical=True, **XGB), own_categories),
    "xgboost on an array": (xgboost.XGBClassifier(**XGB), numbers),
    "xgboost on a sparse matrix": (encoded(xgboost.XGBClassifier(**XGB), sparse_threshold=1), None),
    "lightgbm": (lightgbm.LGBMClassifier(**LGB), own_categories),
    "catboost": (encoded(catboost.CatBoostClassifier(**CAT)), None),
    "boosting": (encoded(HistGradientBoostingClassifier(max_iter=15), sparse_threshold=0), None),
    "imputers": (encoded(LogisticRegression(), **IMPUTING), None),
    "None for a gap": (encoded(LogisticRegression(), numbers=IMPUTING["numbers"]), with_none),
}


@pytest.mark.parametrize("name", LIVE)
def test_a_live_model_gives_what_its_library_gives_gaps_included(name, tmp_path):
    model, form = LIVE[name][0], LIVE[name][1] or (lambda rows: rows)
    result = export(model.fit(form(TRAIN), FAILS), tmp_path / "m.edgeuq", example=form(TRAIN))
    assert (result.compared_rows, result.rounded_rows) == (len(TRAIN), 0)
    found = edgeuq.load(result.path).score(form(NEW) if form is numbers else NEW).probabilities
    np.testing.assert_allclose(found, model.predict_proba(form(NEW)), atol=1e-5)


def test_categories_keep_the_models_codes_whatever_the_example_has(tmp_path):
    model = xgboost.XGBClassifier(enable_categorical=True, **XGB).fit(own_categories(TRAIN), FAILS)
    pumps = own_categories(TRAIN)[TRAIN["kind"] == "pump"].iloc[:, ::-1].assign(label=1)
    example = pumps.astype({"fuel": str, "site": int})
    found = loaded(model, tmp_path, example=example).score(NEW).probabilities
    np.testing.assert_allclose(found, model.predict_proba(own_categories(NEW)), atol=1e-5)
    with pytest.raises(EdgeuqError, match="'kind' whole, since they are not ASCII"):
        loaded(model, tmp_path, example=pumps.astype({"kind": str}))


def test_a_column_that_the_pipeline_drops_is_not_asked_for(tmp_path):
    rows = TRAIN.assign(serial=[f"no. {at}" for at in range(len(TRAIN))], count=range(len(TRAIN)))
    model = encoded(LogisticRegression(), **IMPUTING).fit(rows, FAILS)
    assert len(loaded(model, tmp_path, example=rows).score(NEW)) == len(NEW)


@pytest.mark.parametrize("is_live", [True, False])
def test_a_forest_answers_for_a_gap_but_not_as_its_library_so_that_is_refused(is_live, tmp_path):
    model = RandomForestClassifier(10, random_state=0).fit(numbers(TRAIN), FAILS)
    if is_live:
        with pytest.warns(EdgeuqWarning, match="gap in '1' will be refused"):
            bundle = loaded(model, tmp_path, example=numbers(TRAIN))
    else:
        bundle = loaded(saved(to_onnx(model, numbers(TRAIN)), tmp_path), tmp_path)
    scores = bundle.score(numbers(NEW), on_error="skip")
    assert list(scores.errors) == np.flatnonzero(NEW["hours"].isna()).tolist()
    # Ten votes of 0.1 add up to over 1, and must still be read as probabilities.
    expected = model.predict_proba(numbers(NEW))[scores.positions]
    np.testing.assert_allclose(scores.probabilities, expected, atol=1e-5)


@pytest.mark.parametrize(("texts", "takes_gaps"), [(None, True), (OrdinalEncoder(), False)])
def test_a_file_with_an_input_for_each_column(texts, takes_gaps, tmp_path):
    last = HistGradientBoostingClassifier(max_iter=15)
    model = encoded(last, texts, sparse_threshold=0).fit(TRAIN, FAILS)
    types = TRAIN[:1].astype(dict.fromkeys(TEXTS, object) | dict.fromkeys(NUMBERS, "float32"))
    scores = loaded(saved(to_onnx(model, types), tmp_path), tmp_path).score(NEW, on_error="skip")
    assert list(scores.errors) == np.flatnonzero(NEW["kind"].isna() & (not takes_gaps)).tolist()
    expected = model.predict_proba(NEW)[scores.positions]
    np.testing.assert_allclose(scores.probabilities, expected, atol=1e-5)


def test_a_file_with_one_input_of_several_texts(tmp_path):
    rows = TRAIN[TEXTS].fillna("").to_numpy(object)
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(rows, FAILS)
    bundle = loaded(saved(to_onnx(model, rows[:1].astype(str)), tmp_path), tmp_path)
    found = bundle.score(TRAIN[TEXTS].to_numpy()).probabilities
    np.testing.assert_allclose(found, model.predict_proba(rows), atol=1e-5)
    with pytest.raises(RowError, match="Row 1: the model never saw its category in column 2"):
        bundle.score(["pump", "pump"])


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost"])
def test_a_boosters_file_takes_the_categories_that_it_is_told_of(library, tmp_path):
    def codes(rows):
        own = own_categories(rows)
        return own.apply(
            lambda c: c.cat.codes.where(c.notna()) if c.dtype == "category" else c
        ).to_numpy()

    inputs, path = [("x", FloatTensorType([None, 5]))], tmp_path / "m.onnx"
    if library == "catboost":
        model = catboost.CatBoostClassifier(**CAT).fit(codes(TRAIN), FAILS)
        model.save_model(str(path), format="onnx")
    else:
        model = (
            xgboost.XGBClassifier(**XGB) if library == "xgboost" else lightgbm.LGBMClassifier(**LGB)
        )
        convert = getattr(onnxmltools, f"convert_{library}")
        saved(convert(model.fit(codes(TRAIN), FAILS), initial_types=inputs), tmp_path)
    lists = {name: own_categories(TRAIN)[name].cat.categories.tolist() for name in [*TEXTS, "site"]}
    TRAIN.to_csv(tmp_path / "rows.csv", index=False)
    declared = {"features": list(TRAIN), "categories": lists}
    bundle = loaded(path, tmp_path, preprocess=declared, example=tmp_path / "rows.csv")
    expected = model.predict_proba(codes(NEW))
    np.testing.assert_allclose(bundle.score(NEW).probabilities, expected, atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        OneVsRestClassifier(LogisticRegression()),
        MultiOutputClassifier(LogisticRegression()),
        RandomForestClassifier(3, max_depth=3, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_file_of_several_labels_is_known_for_that(model, tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    model.fit(rows, (rows[:, :3] > 0.3).astype(int))
    expected = model.predict_proba(rows)
    expected = np.array(expected)[:, :, 1].T if isinstance(expected, list) else expected
    scores = loaded(saved(to_onnx(model, rows[:1]), tmp_path), tmp_path).score(rows)
    np.testing.assert_allclose(scores.probabilities, expected, atol=1e-5)
    assert scores.prediction.dtype == bool


@pytest.mark.parametrize(
    ("fill", "takes_gaps"),
    [(torch.nan_to_num, True), (lambda rows: (rows > 60).float(), False), (torch.relu, False)],
    ids=["imputer", "comparison", "relu"],
)
def test_a_network_takes_gaps_only_through_an_imputer(fill, takes_gaps, tmp_path):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(2, 2))

        def forward(self, rows):
            return self.last(fill(rows) / 500)

    model = Network().eval()
    if not takes_gaps:
        with pytest.raises(RowError, match="column 2 is not a finite"):
            loaded(model, tmp_path, example=numbers(TRAIN))
        return
    found = loaded(model, tmp_path, example=numbers(TRAIN)).score(numbers(NEW)).samples[:, 0]
    np.testing.assert_allclose(found, model(torch.tensor(numbers(NEW))).detach(), atol=1e-5)


def test_a_conversion_that_differs_from_its_library_is_refused(tmp_path):
    model = xgboost.XGBClassifier(num_parallel_tree=1, **XGB).fit(numbers(TRAIN), FAILS)
    right = model.predict_proba
    model.predict_proba = lambda rows: np.where(rows[:, :1] > 75, 0.5, right(rows))  # rare rows
    with pytest.raises(EdgeuqError, match="example rows differ from the results of xgboost"):
        loaded(model, tmp_path, example=numbers(TRAIN))
    assert not list(tmp_path.glob("*.edgeuq"))


def test_a_value_that_rounding_puts_across_a_split_is_counted(tmp_path):
    rows = np.random.default_rng(0).normal(size=(400, 2))
    model = lightgbm.LGBMClassifier(**LGB).fit(rows, rows[:, 0] > 0.3)
    split = model.booster_.dump_model()["tree_info"][0]["tree_structure"]["threshold"]
    rows[:2, 0] = split - 1e-12, split + 1e-12
    with pytest.warns(EdgeuqWarning, match="1 of 400 example rows differ"):
        assert export(model, tmp_path / "m.edgeuq", example=rows).rounded_rows == 1


def test_what_cannot_be_converted_says_what_to_do(tmp_path):
    whole = TRAIN.dropna()
    labels = FAILS[whole.index]
    own = catboost.CatBoostClassifier(cat_features=TEXTS, **CAT).fit(whole, labels)
    with pytest.raises(EdgeuqError, match=r"CatBoost cannot write its own .* OneHotEncoder"):
        loaded(own, tmp_path, example=whole)
    model = encoded(LogisticRegression(), **IMPUTING)
    with pytest.raises(EdgeuqError, match="does not run on the example"):
        loaded(model, tmp_path, example=whole)
    with pytest.raises(EdgeuqError, match="Give such rows as `example`"):
        loaded(model.fit(whole, labels), tmp_path)
    with pytest.raises(EdgeuqError, match="lacks the model's columns 'fuel'"):
        loaded(model, tmp_path, example=whole.drop(columns="fuel"))
    words = make_pipeline(
        make_column_transformer((CountVectorizer(), "fuel")), LogisticRegression()
    )
    with pytest.raises(EdgeuqError, match=r"not categories from a list|cannot load"):
        loaded(words.fit(whole, labels), tmp_path, example=whole)


def test_the_rows_for_int8_scales_keep_the_examples_categories(tmp_path, monkeypatch):
    given, fix = [], one_model.fix_what_holds
    monkeypatch.setattr(one_model, "fix_what_holds", lambda *a: given.append(a[2]()) or fix(*a))
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU()),
        torch.nn.Linear(64, 2),
    )
    rows = TRAIN[["load", "fuel"]][:300].assign(load=lambda each: each["load"] / 50)
    declared = {"features": list(rows), "categories": {"fuel": ["diesel", "grid"]}}
    loaded(model, tmp_path, example=rows, preprocess=declared, precision="int8")
    assert set(given[0][:, 1]) == {0, 1}


@pytest.mark.parametrize("name", ["m.joblib", "m.pkl"])
def test_a_saved_estimator_needs_trust_and_takes_a_file_without_a_header(run_cli, name):
    rows = np.nan_to_num(numbers(TRAIN))
    model = RandomForestClassifier(5, random_state=0).fit(rows, FAILS)
    with Path(name).open("wb") as file:
        (joblib if name.endswith("joblib") else pickle).dump(model, file)
    np.savetxt("rows.csv", rows, delimiter=",")
    command = ["export", name, "--example", "rows.csv", "--no-header"]
    assert "--trust-pickle" in run_cli(*command).stderr
    assert run_cli(*command, "--trust-pickle").exit_code == 0
    named = pd.DataFrame(rows).add_prefix("x")  # no row was taken for the names
    found = edgeuq.load("m.edgeuq").score(named).probabilities
    np.testing.assert_allclose(found, model.predict_proba(rows), atol=1e-5)
