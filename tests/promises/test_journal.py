"""The journal under a full disk, damage, deletion and another release."""

import resource
import sqlite3
import subprocess
from contextlib import closing

import pytest

from lrd.daemon.store import schema
from support.daemon import BIN, lrctl
from support.trainer import Trainer
from support.waiting import until


@pytest.fixture
def journal(home):
    return home / "journal.sqlite"


@pytest.fixture
def run(daemon):
    trainer = Trainer()
    trainer.update()
    trainer.send(daemon.control.scale, 0.5)
    trainer.update()
    return trainer


def limit_files(daemon, size):
    """Writes past this size fail, as they do on a full disk."""
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_on_a_full_disk_overrides_apply_unsaved_and_are_written_once_there_is_room(daemon, run):
    limit_files(daemon, 0)
    reply = run.during(lambda: daemon.control.scale(0.25))
    assert (reply.outcome, reply.saved, run.update()) == ("applied", False, 0.0125)
    assert "not saved" in run.during(lambda: lrctl("scale", "0.5")).stdout
    assert "cannot be written" in daemon.control.status().problems[0]
    limit_files(daemon, resource.RLIM_INFINITY)
    until(lambda: not daemon.control.status().problems)
    run.hook.close()
    daemon.kill()
    daemon.start()
    assert [o.text for o in daemon.control.status().overrides] == ["scale 0.5", "scale 0.25", "scale 0.5"]


def test_what_a_full_disk_and_a_crash_lost_comes_back_from_the_trainer(daemon, run):
    limit_files(daemon, 0)
    run.during(daemon.control.undo)
    run.during(lambda: daemon.control.scale(0.25))
    daemon.kill()
    run.receive(daemon.start)
    assert run.update() == 0.025
    assert [override.text for override in daemon.control.status().overrides] == ["scale 0.25"]


def test_a_daemon_starts_on_a_full_disk(stopped_daemon):
    no_room = (0, resource.RLIM_INFINITY)
    daemon = stopped_daemon.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, no_room))
    run = Trainer()
    run.update()
    assert not run.during(lambda: daemon.control.set(0.02)).saved
    limit_files(daemon, resource.RLIM_INFINITY)
    until(lambda: not daemon.control.status().problems)
    assert run.during(lambda: daemon.control.scale(0.5)).saved
    assert run.update() == 0.01


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 99,
        lambda data: data[:5000],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
    ],
)
def test_a_damaged_journal_is_set_aside_and_the_trainer_puts_its_overrides_back(daemon, run, journal, damage):
    daemon.stop()
    journal.write_bytes(damaged := damage(journal.read_bytes()))
    run.receive(daemon.start)
    assert [path.read_bytes() for path in journal.parent.glob("*.damaged-*")] == [damaged]
    assert [override.text for override in daemon.control.status().overrides] == ["scale 0.5"]
    assert "was damaged" in daemon.control.status().problems[0]
    assert run.update() == 0.05
    run.send(daemon.control.undo)
    assert run.update() == 0.1


def test_a_journal_deleted_under_the_daemon_is_written_anew(daemon, run, journal):
    for path in journal.parent.glob("journal*"):
        path.unlink()
    until(lambda: daemon.log("journal_deleted"))
    run.send(daemon.control.scale, 0.25)
    run.hook.close()
    daemon.kill()
    daemon.start()
    assert [override.text for override in daemon.control.status().overrides] == ["scale 0.5", "scale 0.25"]


def test_a_newer_journal_is_refused_untouched(daemon, run, journal):
    daemon.stop()
    with closing(sqlite3.connect(journal)) as database:
        database.execute(f"PRAGMA user_version = {len(schema.MIGRATIONS) + 1}")
    before = {path.name: path.read_bytes() for path in journal.parent.glob("journal*")}
    result = subprocess.run([BIN / "lrd"], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Upgrade lrd" in result.stderr
    assert {path.name: path.read_bytes() for path in journal.parent.glob("journal*")} == before


def test_a_migration_is_all_or_nothing(daemon, run, journal, monkeypatch):
    daemon.stop()
    released, add_column = schema.MIGRATIONS, "ALTER TABLE runs ADD COLUMN extra"
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, f"{add_column}; SELECT missing"])
    with pytest.raises(sqlite3.OperationalError):
        schema.connect(journal)
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, add_column])
    with closing(schema.connect(journal)) as database:
        assert database.execute("SELECT name, extra FROM runs").fetchall() == [("train", None)]
        assert database.execute("PRAGMA user_version").fetchone() == (len(released) + 1,)
