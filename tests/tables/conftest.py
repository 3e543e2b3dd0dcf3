import pytest

from edgeuq.modalities.reading import read_all
from edgeuq.tables import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Save some content under a name, and read all of it back."""

    def read(content, spec, name="data.csv", *, labelled=True, limit=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_all(path, spec, ReadOptions(**options), labelled=labelled, limit=limit)

    return read
