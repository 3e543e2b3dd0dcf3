import pytest

from tests.deployed import deploy


@pytest.fixture
def deployed(tmp_path_factory):
    return lambda name="classes": deploy(name, tmp_path_factory)
