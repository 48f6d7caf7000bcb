import pytest

from scenarios.actions.loop import Loop


@pytest.fixture
def run(daemon):
    """A script with "save" and "eval", five updates in."""
    loop = Loop()
    loop.update(5)
    return loop
