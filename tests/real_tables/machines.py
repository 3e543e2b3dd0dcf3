"""A table of machines, with categories and gaps, and the models that people fit to such."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

NUMBERS, TEXTS = ["load", "hours"], ["kind", "fuel"]
KINDS = {"pump": "grid", "fan": "grid", "crane": "diesel", "Kühler, alt": "diesel"}


def machines(count, seed):
    """The rows, and whether each fails. `hours` and `kind` have gaps, and kind decides fuel."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(list(KINDS), count)
    rows = pd.DataFrame(
        {
            "load": rng.normal(50, 10, count).round(2),
            "kind": kind,
            "hours": rng.uniform(0, 900, count).round(1),
            "site": rng.choice([101, 205, 330], count),
            "fuel": [KINDS[each] for each in kind],
        }
    )
    for name in ("hours", "kind"):
        rows.loc[rng.random(count) < 0.1, name] = np.nan
    odds = (rows["load"] - 50) / 3 + 3 * (kind == "fan") - 3 * rows["hours"].isna()
    odds += rows["site"] == 205
    return rows, (odds > rng.logistic(size=count)).to_numpy(int)


def as_categories(rows, like=None):
    names = [*TEXTS, "site"]
    return rows.astype(
        (rows if like is None else like).astype(dict.fromkeys(names, "category")).dtypes
    )


def encoded(last, texts=None, numbers="passthrough", **options):
    texts = texts or OneHotEncoder(handle_unknown="ignore")
    steps = (texts, TEXTS), (OneHotEncoder(), ["site"]), (numbers, NUMBERS)
    return make_pipeline(make_column_transformer(*steps, **options), last)


TRAIN, FAILS = machines(2000, 0)
NEW, NEW_FAILS = machines(1200, 1)
