import time

import pytest

from lrd.daemon.core import views
from support.daemons.wired import WiredConnection, WiredDaemon


class Wired(WiredDaemon):
    def overrides(self):
        """As `status` lists them."""
        return views.status(self.registry.by_name("train"), [], time.time()).overrides


@pytest.fixture
def wired(tmp_path, monkeypatch):
    """The daemon's real state, joined to each new trainer by direct calls. Its files are in `tmp_path`."""
    daemon = Wired(tmp_path)
    monkeypatch.setattr(
        "lrd_client._run.session.DaemonConnection",
        lambda reporter, _, alert: WiredConnection(daemon, reporter, alert),
    )
    monkeypatch.setattr("lrd.daemon.signals.files.SETTLE_SECONDS", 0)
    yield daemon
    daemon.journal.close()
