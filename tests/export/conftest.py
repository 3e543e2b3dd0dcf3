import pytest

from edgeuq.spelling import spelling_flags


@pytest.fixture(autouse=True)
def as_on_the_command_line():
    """These tests call `export`, and expect its messages to name flags."""
    with spelling_flags():
        yield
