from contextlib import closing

import pytest

from scenarios.actions.loop import Loop
from support.daemons.nursery import ForkedDaemon, Nursery


@pytest.fixture(scope="session")
def nursery(tmp_path_factory):
    with closing(Nursery(tmp_path_factory.mktemp("nursery"))) as nursery:
        yield nursery


@pytest.fixture
def daemon(nursery, home):
    """A real daemon for each test, forked to spare it the imports."""
    daemon = ForkedDaemon(nursery, home).start()
    yield daemon
    daemon.stop()
    assert not [event for event in daemon.log() if "exception" in event]


@pytest.fixture
def run(daemon):
    """A script with "save" and "eval", five updates in."""
    loop = Loop()
    loop.update(5)
    return loop
