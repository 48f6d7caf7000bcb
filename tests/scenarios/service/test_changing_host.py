"""The host changes under a running daemon: its clock, its name, its addresses or its journal."""

import socket

import pytest

from lrd import Control, Unreachable
from support.daemon import Daemon, lrctl
from support.daemons.sick_host import SickHost
from support.service import new_key
from support.trainer import Trainer
from support.waiting import until


def test_commands_reach_the_newest_run_whichever_way_the_clock_is_set(stopped_daemon, tmp_path):
    host = SickHost(tmp_path / "host")
    daemon, older = stopped_daemon.start(**host.environment), Trainer()
    older.update()
    host.set_clock(7200)  # `daemon.control` has just read the clock
    assert older.during(lambda: daemon.control.set(0.05)).outcome == "applied"
    late = daemon.ask({"op": "set", "lr": 0.2, "deadline": daemon.control._ping().time - 7190})
    assert "or the daemon's clock was set forward" in late["error"]
    older.hook.close()

    host.set_clock(-7200)
    newer = Trainer()
    newer.update()
    checkpoint = newer.save()
    newer.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    daemon.kill()
    daemon.start(**host.environment).control.set(0.01, run="train")
    assert Trainer().load(checkpoint).update() == 0.01


def test_a_renamed_host_is_told_where_its_daemon_is(tmp_path, monkeypatch):
    daemon = Daemon(tmp_path / ".local/state/lrd/old-name", tmp_path / "log").start()
    monkeypatch.delenv("LRD_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    try:
        assert f"another name of this host. Run: export LRD_HOME={daemon.home}" in lrctl("status").stderr
    finally:
        daemon.stop()
    with pytest.raises(Unreachable, match="Start one with"):
        Control().status()


def test_a_name_with_only_an_ipv6_address_is_reached(stopped_daemon, tmp_path, monkeypatch):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as probe:
            port = probe.getsockname()[1]
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    stopped_daemon.start("--listen", f"tcp://[::1]:{port}")
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *rest: resolve({"six.test": "::1"}[name], *rest))
    monkeypatch.setenv("LRD_KEY", new_key(tmp_path, "node"))
    monkeypatch.setenv("LRD_ENDPOINT", f"tcp://six.test:{port}")
    run = Trainer()
    run.update()
    with Control() as control:
        assert run.during(lambda: control.set(0.01)).outcome == "applied"
    assert run.update() == 0.01


@pytest.mark.parametrize("running", [False, True])
def test_a_journal_that_was_emptied_is_reported(daemon, home, running):
    run = Trainer()
    run.update()
    run.during(lambda: daemon.control.set(0.01))
    if not running:
        daemon.stop()
    (home / "journal.sqlite").write_bytes(b"")
    if not running:
        assert "emptied to 0 bytes" in lrctl("doctor").stdout
        daemon.start()
    assert "emptied to 0 bytes" in until(lambda: daemon.control._ping().journal_problem)
    until(daemon.control.runs)
    daemon.stop()
    assert [o.text for o in daemon.start().control.status().overrides] == ["set 0.01"]
