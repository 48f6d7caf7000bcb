import pytest

from scenarios.knobs.rigs import Operator
from scenarios.steering.conftest import wired  # noqa: F401


@pytest.fixture
def operator(wired):  # noqa: F811
    return Operator(wired)
