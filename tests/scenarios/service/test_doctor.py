"""`lrctl doctor`, with each fault really there."""

import json
import socket
import sqlite3
import sys
from contextlib import closing

from support.daemon import BIN, Daemon, lrctl
from support.service import contents, free_address, in_own_namespace, new_key, run, unprivileged
from support.waiting import until

NO_INOTIFY = ["sh", "-c", 'echo 0 > /proc/sys/user/max_inotify_instances && exec "$@"', "sh"]


def failures(*prefix, **environment):
    """The text of each check that failed."""
    result = run(*prefix, BIN / "lrctl", "doctor", "--json", **environment)
    findings = json.loads(result.stdout)
    assert all(bool(finding["remedy"]) != finding["ok"] for finding in findings)
    failed = {f["check"]: f"{f['detail']} {f['remedy']}" for f in findings if not f["ok"]}
    assert result.returncode == bool(failed)
    return failed


def test_a_healthy_daemon_passes_every_check_and_nothing_changes(daemon, home):
    daemon.signal_file().write_text("1e-4\n")
    before = contents(home)
    result = lrctl("doctor")
    checks = ["daemon", "versions", "socket", "permissions", "journal", "watching"]
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["ok", check] for check in checks]
    assert (result.returncode, contents(home)) == (0, before)


def test_no_daemon_and_no_home(tmp_path):
    result = lrctl("doctor", LRD_HOME=str(tmp_path / "new" / "home"))
    assert result.returncode == 1
    assert [line.split()[1] for line in result.stdout.splitlines() if "FAILED" in line] == [
        "daemon",
        "socket",
    ]
    assert "lrctl service install" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_frozen_daemon_and_then_its_stale_socket(daemon, home):
    daemon.freeze()
    found = failures()
    assert list(found) == ["daemon"]
    assert f"kill -CONT {daemon.process.pid}" in found["daemon"]

    daemon.kill()
    before = contents(home)
    found = failures()
    assert list(found) == ["daemon", "socket"]
    assert "stale" in found["socket"]
    assert contents(home) == before


def test_files_in_the_way(home):
    for name in "lrd.sock", "signals":
        (home / name).write_text("mine")
    (home / "journal.sqlite").mkdir()
    before = contents(home)
    found = failures()
    assert "is not a socket" in found["socket"]
    assert "is not a folder" in found["watching"]
    assert "cannot check" in found["journal"]
    assert contents(home) == before
    assert "not a folder of your own" in failures(LRD_HOME=str(home / "signals"))["permissions"]


def test_a_newer_and_a_damaged_journal(daemon, home):
    daemon.stop()
    journal = home / "journal.sqlite"
    sound = journal.read_bytes()
    with closing(sqlite3.connect(journal)) as database:
        database.execute("PRAGMA user_version = 999")
    for content, cause in (
        (journal.read_bytes(), f"{journal} has schema version 999"),
        (sound[:4096] + b"\xff" * (len(sound) - 4096), f"{journal} is damaged"),
    ):
        journal.write_bytes(content)
        before = contents(home)
        assert cause in failures()["journal"]
        assert contents(home) == before

    daemon.start()
    found = failures()
    assert list(found) == ["journal"]
    assert str(next(home.glob("journal.sqlite.damaged-*[0-9]"))) in found["journal"]


def test_a_full_disk():
    small = 'mount -t tmpfs -o size=64k,mode=700 none "$LRD_HOME" && exec "$@"'
    prefix = in_own_namespace("--map-root-user", "--mount")
    assert "is full" in failures(*prefix, "sh", "-c", small, "sh")["journal"]


def test_a_daemon_of_another_release(wrapped_daemon):
    script = "import lrd._version as v; v.__version__ = '0.0.1'; from lrd.daemon.main import main; main()"
    wrapped_daemon(sys.executable, "-c", script)
    found = failures()
    assert list(found) == ["versions"]
    assert "the daemon is lrd 0.0.1" in found["versions"]


def test_too_much_access(stopped_daemon, home, tmp_path):
    signals = tmp_path / "signals"
    stopped_daemon.start("--signals", signals)
    new_key(tmp_path, "node")
    for path, remedy in (home, "700"), (signals, "o-w"), (home / "keys" / "server.key", "600"):
        mode = path.stat().st_mode
        path.chmod(0o777)
        assert f"chmod {remedy} {path}" in failures()["permissions"]
        assert path.stat().st_mode & 0o777 == 0o777
        path.chmod(mode)


def test_too_little_access(daemon, home):
    prefix = unprivileged()
    for path, checks in (
        (home / "signals", ["permissions", "watching"]),
        (home / "lrd.sock", ["daemon", "socket"]),
        (home / "journal.sqlite", ["permissions", "journal"]),
    ):
        mode = path.stat().st_mode
        path.chmod(0)
        assert list(failures(*prefix)) == checks
        path.chmod(mode)
    daemon.stop()
    home.chmod(0)
    assert "chmod 700" in failures(*prefix)["permissions"]
    home.chmod(0o700)


def test_no_file_events_for_the_doctor_or_for_the_daemon(wrapped_daemon):
    prefix = [*in_own_namespace("--map-root-user"), *NO_INOTIFY]
    assert "max_user_instances" in failures(*prefix)["watching"]
    daemon = wrapped_daemon(*prefix, BIN / "lrd")
    until(lambda: daemon.log("file_events_unavailable"))
    assert list(failures()) == ["watching"]


def test_a_remote_daemon(stopped_daemon, tmp_path):
    address, key = free_address(), new_key(tmp_path, "node")
    remote = {"LRD_ENDPOINT": address, "LRD_KEY": key, "LRD_HOME": str(tmp_path / "elsewhere")}
    assert "lrd --listen" in failures(**remote)["daemon"]
    stopped_daemon.start("--listen", address)
    assert failures(**remote) == {}
    assert "LRD_KEY is not set" in failures(**remote | {"LRD_KEY": ""})["daemon"]
    lrctl("keys", "revoke", "node")
    assert "revoked" in failures(**remote)["daemon"]
    assert not (tmp_path / "elsewhere").exists()


def test_a_host_that_was_renamed(tmp_path):
    name = f"once-{socket.gethostname()}"
    old = Daemon(tmp_path / ".local" / "state" / "lrd" / name, tmp_path / "log").start()
    try:
        assert f"export LRD_HOME={old.home}" in failures(HOME=str(tmp_path), LRD_HOME="")["daemon"]
    finally:
        old.stop()
