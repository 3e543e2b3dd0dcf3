import pytest

from edgeuq.modalities.sources import read_all
from edgeuq.spelling import spelling_flags
from edgeuq.tables import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Save some content under a name, and read all of it back, as a command would."""

    def read(content, spec, name="data.csv", *, labelled=True, limit=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with spelling_flags():
            return read_all(path, spec, ReadOptions(**options), labelled=labelled, limit=limit)

    return read
