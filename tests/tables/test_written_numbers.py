"""Many numbers are written in a quicker way, which must give printf's text."""

import json

import numpy as np

from edgeuq.tables.results.lines import Csv, JsonLines, ResultRows


def test_a_long_column_is_written_as_printf_writes_each_number():
    rng = np.random.default_rng(0)
    powers = 10.0 ** np.arange(-12, 13)
    values = np.concatenate(
        [
            rng.normal(size=20_000) * 10 ** rng.uniform(-9, 9, 20_000),
            (rng.integers(10**6, 10**7, 2000) + 0.5) / 10.0 ** rng.integers(1, 11, 2000),
            rng.random(2000).astype(np.float32),
            *(powers, -powers, np.nextafter(powers, 0), powers * (1 - 4e-8), [0.0, -0.0]),
        ]
    )
    results = ResultRows([1] * (len(values) + 2), {}, {"x": np.append(values, [np.nan, np.inf])})
    assert Csv((), False).scored(results) == [f"1,{each:.7g}" for each in values] + ["1,"] * 2
    assert json.loads(JsonLines(()).scored(results)[-1]) == {"row": 1, "x": None}
