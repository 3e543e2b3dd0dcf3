import os
from pathlib import Path

import pytest

from edgeuq.tables import ReadOptions, read_all


@pytest.fixture
def read(tmp_path):
    """Save some content under a name, and read all of it back."""

    def read(content, spec, name="data.csv", *, labelled=True, limit=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_all(path, spec, ReadOptions(**options), labelled=labelled, limit=limit)

    return read


@pytest.fixture
def real_data():
    if "EDGEUQ_DATA" not in os.environ:
        pytest.skip("EDGEUQ_DATA does not name a folder of data sets")
    return Path(os.environ["EDGEUQ_DATA"])
