"""Boosted trees on a table with categories and gaps, and a regressor of two targets.

    python bench/real_tables.py DATA

DATA holds `adult` and `power_plant`, each with a train, a validation and a test file.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import xgboost
from mapie.risk_control import BinaryClassificationController, BinaryRisk
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.export.sources.estimators import load_estimator
from edgeuq.fit import fit_novelty

MAX_ERROR, MAX_NOVELTY, COVERAGE = 0.05, 0.99, 0.9
TIMED_ROWS, ROUNDS, DEALS = 200, 5, 100
SPLITS = ("train", "validation", "test")


def read(folder, split):
    return pd.read_csv(next(folder.glob(f"{split}.csv*")))


def models(texts, numbers):
    def encoded(scaler):
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return ColumnTransformer([("texts", one_hot, texts), ("numbers", scaler, numbers)])

    quiet_catboost = catboost.CatBoostClassifier(verbose=0, allow_writing_files=False)
    boosting = HistGradientBoostingClassifier(random_state=0)
    return {
        "XGBoost": xgboost.XGBClassifier(enable_categorical=True),
        "LightGBM": lightgbm.LGBMClassifier(verbose=-1),
        "scikit-learn": make_pipeline(encoded(StandardScaler()), boosting),
        "CatBoost": make_pipeline(encoded("passthrough"), quiet_catboost),
    }


def accepted_by_mapie(validation, truth, test):
    """Learn then Test on the error among accepted rows, by MAPIE's best procedure for it."""
    is_right = (validation.argmax(axis=1) == truth).astype(int)
    risk = BinaryRisk(
        risk_occurrence=lambda right, accepted: right == 1,
        risk_condition=lambda right, accepted: accepted == 1,
        higher_is_better=True,
    )
    thresholds = []
    for method in ("bonferroni", "bonferroni_holm", "fixed_sequence"):
        controller = BinaryClassificationController(
            lambda sure: np.column_stack([1 - sure[:, 0], sure[:, 0]]),
            risk,
            target_level=1 - MAX_ERROR,
            confidence_level=0.9,
            best_predict_param_choice=risk,
            list_predict_params=np.linspace(0.5, 0.99, 100),
            fwer_method=method,
        )
        controller.calibrate(validation.max(axis=1)[:, None], is_right)
        thresholds += list(controller.valid_predict_params)
    return test.max(axis=1) >= min(thresholds, default=np.inf)


def codes_of(rows):
    return rows.apply(lambda c: c.cat.codes.where(c.notna()) if c.dtype == "category" else c)


def bare_call(model, rows, folder):
    """The converter's own graph, on tensors that are ready."""
    source = load_estimator(model, rows, folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(source.onnx_path, options)
    if len(inputs := session.get_inputs()) == 1:
        feeds = [{inputs[0].name: row[None]} for row in codes_of(rows).to_numpy(np.float32)]
    else:
        kinds = {each.name: object if "string" in each.type else np.float32 for each in inputs}
        feeds = [
            {n: np.array([[str(v) if kinds[n] is object else v]], kinds[n]) for n, v in row.items()}
            for row in rows.to_dict("records")
        ]
    return lambda at: session.run(None, feeds[at])


def median_times(calls):
    """In microseconds. The contenders take turns, so that a slow spell falls on all."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            for at in range(TIMED_ROWS):
                start = time.perf_counter()
                call(at)
                times[name].append(time.perf_counter() - start)
    return {name: 1e6 * np.median(each) for name, each in times.items()}


def time_one_row(model, predictor, rows, folder):
    frames, records = [rows[at : at + 1] for at in range(len(rows))], rows.to_dict("records")

    def answer(row):
        scores = predictor.score(row, max_error=MAX_ERROR)
        return scores.prediction, scores.probabilities, scores.defer

    return median_times(
        {
            "library": lambda at: model.predict_proba(frames[at]),
            "bare": bare_call(model, rows, folder),
            "record": lambda at: answer(records[at]),
            "frame": lambda at: answer(frames[at]),
        }
    )


def catboost_on_codes(rows, truth, texts, folder):
    """The quickest that a library gets: a frame of plain numbers, and nothing around the model."""
    dtypes = rows["train"].astype(dict.fromkeys(texts, "category")).dtypes
    coded = {split: codes_of(each.astype(dtypes)) for split, each in rows.items()}
    model = catboost.CatBoostClassifier(verbose=0, allow_writing_files=False)
    model.fit(coded["train"], truth["train"])
    bundle = export(model, folder / "codes.edgeuq", example=coded["train"]).path
    calibrate((coded["validation"], truth["validation"]), bundle)
    return time_one_row(model, edgeuq.load(bundle, threads=1), coded["test"][:TIMED_ROWS], folder)


def faults(test):
    swapped = test["sex"].map({"Male": "Female", "Female": "Male"})
    return {
        "Unchanged": test,
        "An age of 300": test.assign(age=300),
        "An unseen occupation": test.assign(occupation="Astronaut"),
        "Hours given in minutes": test.assign(hours_per_week=60 * test["hours_per_week"]),
        "Husbands and wives with the other sex": test.assign(sex=swapped)[
            test["relationship"].isin(["Husband", "Wife"])
        ],
        "Age missing, which it never was": test.assign(age=np.nan),
        "Occupation missing, as in 6% of training rows": test.assign(occupation=None),
    }


def adult(data, folder):
    rows = {split: read(data / "adult", split) for split in SPLITS}
    truth = {split: (each.pop("label") == ">50K").to_numpy(int) for split, each in rows.items()}
    texts = [name for name in rows["train"] if rows["train"][name].dtype.kind not in "if"]
    numbers = [name for name in rows["train"] if name not in texts]
    dtypes = rows["train"].astype(dict.fromkeys(texts, "category")).dtypes
    quality, speed, novelty = {}, {}, {}
    for name, model in models(texts, numbers).items():
        own = rows if hasattr(model, "steps") else {s: r.astype(dtypes) for s, r in rows.items()}
        model.fit(own["train"], truth["train"])
        bundle = export(model, folder / f"{name}.edgeuq", example=own["train"]).path
        expected = model.predict_proba(own["test"])
        found = edgeuq.load(bundle).score(rows["test"], on_error="skip")
        is_equal = np.abs(found.probabilities - expected[found.positions]).max(axis=1) <= 1e-5

        calibrate((rows["validation"], truth["validation"]), bundle)
        predictor = edgeuq.load(bundle, threads=1)
        scores = predictor.score(rows["test"], max_error=MAX_ERROR)
        is_wrong = scores.prediction.astype(int) != truth["test"]
        by_mapie = accepted_by_mapie(
            model.predict_proba(own["validation"]), truth["validation"], expected
        )
        quality[name] = {
            "Within 1e-5": f"{is_equal.sum() / len(expected):.2%}",
            "Accepted": f"{1 - scores.defer.mean():.1%}",
            "Wrong": f"{is_wrong[~scores.defer].mean():.2%}",
            "MAPIE accepts": f"{by_mapie.mean():.1%}",
            "MAPIE wrong": f"{(expected.argmax(axis=1) != truth['test'])[by_mapie].mean():.2%}",
        }
        speed[name] = time_one_row(model, predictor, own["test"][:TIMED_ROWS], folder)

        fit_novelty((rows["train"], truth["train"]), bundle, holdout=rows["validation"])
        predictor = edgeuq.load(bundle)
        novelty[name] = {
            fault: f"{predictor.score(each, max_novelty=MAX_NOVELTY).defer.mean():.1%}"
            for fault, each in faults(rows["test"]).items()
        }
    speed["CatBoost, on codes"] = catboost_on_codes(rows, truth, texts, folder)
    times = pd.DataFrame(speed).T.add_suffix(", us")
    times["library / record"] = times["library, us"] / times["record, us"]
    for table in (pd.DataFrame(quality).T, times, pd.DataFrame(novelty)):
        print(table.to_string(float_format="{:,.0f}".format), end="\n\n")


def two_targets(data, folder):
    """The plant's output in kW, and the vacuum in metres of mercury, from the weather."""
    rows = {split: read(data / "power_plant", split) for split in SPLITS}
    columns = list(rows["train"])
    targets = {
        split: pd.DataFrame({"kW": each.pop(columns[-1]) * 1000, "mHg": each.pop(columns[1]) / 100})
        for split, each in rows.items()
    }
    model = MultiOutputRegressor(HistGradientBoostingRegressor(random_state=0))
    model.fit(rows["train"], targets["train"])
    bundle = export(model, folder / "two.edgeuq", example=rows["train"], labels="kW,mHg").path
    new_rows, new_targets = (pd.concat([each[s] for s in SPLITS[1:]]) for each in (rows, targets))
    rng, shares = np.random.default_rng(0), []
    for _ in range(DEALS):  # one deal's coverage has a standard deviation of over a point
        own, others = np.split(rng.permutation(len(new_rows)), [len(rows["validation"])])
        calibrate((new_rows.iloc[own], new_targets.iloc[own]), bundle, method="softmax")
        scores = edgeuq.load(bundle).score(new_rows.iloc[others], coverage=COVERAGE)
        truth = new_targets.iloc[others].to_numpy()
        shares.append(((scores.lower <= truth) & (truth <= scores.upper)).all(axis=1).mean())
    print(f"Over {DEALS} deals, both targets are covered in {np.mean(shares):.1%} of the rows")
    calibrate((rows["validation"], targets["validation"]), bundle)
    scores = edgeuq.load(bundle).score(rows["test"], coverage=COVERAGE)
    is_inside = (scores.lower <= targets["test"]) & (targets["test"] <= scores.upper)
    print(f"As the files are dealt, in {is_inside.all(axis=1).mean():.1%} of {len(scores):,}")
    table = {
        "covered": is_inside.mean(),
        "RMSE": ((scores.prediction - targets["test"]) ** 2).mean() ** 0.5,
        "width": (scores.upper - scores.lower).mean(axis=0),
    }
    print(pd.DataFrame(table).to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        adult(Path(sys.argv[1]), Path(scratch))
        two_targets(Path(sys.argv[1]), Path(scratch))
