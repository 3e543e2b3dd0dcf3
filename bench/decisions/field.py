"""Whether a sheet's labels measure the error truly, and whether they calibrate a true promise.

    python bench/decisions/field.py DATA

The model is LightGBM on `adult`, as logits that a bundle passes through. Each month draws its rows
from the test rows with another mix of ages, and has up to 6% of its labels changed.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from promises import passing_through, two_classes
from scipy.stats import beta

import edgeuq
from edgeuq import scoring
from edgeuq.calibration import calibrate
from edgeuq.monitor import Monitor, sample
from edgeuq.monitor.betting import Draws

MAX_ERROR, MONTH_ROWS, LABELS, CALIBRATION_LABELS = 0.05, 5000, 300, 1500
COLUMNS = ["first", "second", "number"]


def populations(data):
    train, *new = (
        pd.read_csv(next(data.glob(f"adult/{name}.csv*")))
        for name in ("train", "validation", "test")
    )
    kinds = train.astype({n: "category" for n in train if train[n].dtype.kind not in "if"}).dtypes
    model = lightgbm.LGBMClassifier(verbose=-1)
    model.fit(train.astype(kinds).drop(columns="label"), train.label)
    for rows in new:
        margins = model.predict(rows.astype(kinds).drop(columns="label"), raw_score=True)
        table = pd.DataFrame(two_classes(margins), columns=COLUMNS[:2])
        yield table.assign(number=rows.index, age=rows.age, label=(rows.label == ">50K") * 1)


def logged(rows, bundle, folder):
    """With the log, and each result beside its truth."""
    (log := folder / "log.jsonl").unlink(missing_ok=True)
    rows[COLUMNS].assign(number=range(len(rows))).to_csv(folder / "rows.csv", index=False)
    reading = edgeuq.ReadOptions(keep=tuple(COLUMNS))
    scoring.score(folder / "rows.csv", bundle, output=folder / "o.csv", log=log, reading=reading)
    results = pd.read_csv(folder / "o.csv").assign(label=rows.label.to_numpy())
    return log, results.set_index("id")


def labelled_sheet(log, results, count, seed):
    (path := log.with_name("sheet.csv")).unlink(missing_ok=True)
    sample(log, path, n=count, seed=seed)
    sheet = pd.read_csv(path)
    sheet.assign(label=results.label[sheet["id"]].tolist()).to_csv(path, index=False)
    return path


def plain_widths(results, counts, rng):
    """Of a plain random sample: by the same confidence sequence, and by one exact look."""
    drawn = results.iloc[rng.permutation(len(results))]
    for count in counts:
        accepted = drawn[:count][~drawn[:count].defer]
        hits, ones = (accepted.prediction != accepted.label).to_numpy(float), np.ones(len(accepted))
        wrong, right = hits.sum(), len(hits) - hits.sum()
        once = beta.ppf(0.95, wrong + 1, right) - (wrong and beta.ppf(0.05, wrong, right + 1))
        yield np.ptp(Draws(hits, ones, ones).interval()), once


def months(test, bundle, folder, count):
    rng, counts = np.random.default_rng(0), [50, 100, 150, 200, 300, 450, 700, 1000]
    found, plain = [], []
    for month in range(count):
        tilt = np.exp(rng.uniform(-0.04, 0.04) * test.age)
        rows = test.sample(MONTH_ROWS, replace=True, weights=tilt, random_state=rng)
        rows["label"] ^= rng.random(MONTH_ROWS) < rng.choice([0, 0, 0.02, 0.06])
        log, results = logged(rows, bundle, folder)
        (own,) = Monitor(bundle).measure(log, labelled_sheet(log, results, LABELS, month))
        true = (results.prediction != results.label)[~results.defer].mean()
        found.append((true, own.rate, own.low, own.high, own.verdict))
        plain.append(list(plain_widths(results, counts, rng)))
    table = pd.DataFrame(found, columns=["true", "rate", "low", "high", "verdict"])
    width = (table.high - table.low).mean()
    print(
        f"The interval holds the truth in {table.true.between(table.low, table.high).sum()} of "
        f"{count} months. It is {width:.2%} wide, and its estimate is off by "
        f"{(table.rate - table.true).mean():+.2%} on average."
    )
    print(pd.crosstab(table.true > MAX_ERROR, table.verdict, rownames=["truly broken"]))
    for name, widths in zip(("the same sequence", "one look"), np.mean(plain, 0).T, strict=True):
        needed = np.exp(np.interp(-np.log(width), -np.log(widths), np.log(counts)))
        print(f"For that width, a plain sample with {name} takes {needed:.0f} labels.")


def calibrations(test, bundle, folder, count):
    (log, results), errors, accepted = logged(test, bundle, folder), [], []
    for seed in range(count):
        sheet = labelled_sheet(log, results, CALIBRATION_LABELS, seed)
        try:
            calibrate(sheet, bundle, output=folder / "new.edgeuq", force=True)
        except edgeuq.OptionError:
            continue
        scores = edgeuq.load(folder / "new.edgeuq").score(test[COLUMNS])
        errors.append((scores.prediction.astype(int) != test.label)[~scores.defer].mean())
        accepted.append(1 - scores.defer.mean())
    print(
        f"Of {count} sheets, {np.sum(np.array(errors) > MAX_ERROR)} gave a broken promise, and "
        f"{count - len(errors)} were refused. The others accept {np.mean(accepted):.1%} of rows."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--times", type=int, default=200)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    validation, test = populations(given.data)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = passing_through(2, folder := Path(scratch))
        calibrate((validation[COLUMNS], validation.label), bundle, max_error=MAX_ERROR)
        months(test, bundle, folder, given.times)
        calibrations(test, bundle, folder, given.times)
