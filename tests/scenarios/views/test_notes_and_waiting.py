"""`lrctl note`, `history --surviving` and `lrctl wait`."""

import json
import subprocess

import pytest

from lrd import Refused
from support.daemon import BIN, lrctl
from support.trainer import Trainer
from support.waiting import until


def test_a_note_outlives_the_rollback_that_undoes_a_change(daemon):
    run, control = Trainer(), daemon.control
    run.update()
    run.send(control.set, 0.05)
    run.update(4)
    checkpoint = run.save()
    undone = run.send(control.scale, 0.5).id
    run.update(3)
    assert lrctl("note", "new [b]shard\x1b", "list").stdout == "train: noted at step 8\n"
    run.send(control.clear, undone)
    run.update()
    control.status()
    assert run.load(checkpoint).update() == 0.05

    def story(events):
        return [(e["event"], e["step"]) for e in events if e["event"] not in ("accepted", "withdrawn")]

    kept = [("started", 0), ("applied", 1), ("note", 8), ("resumed", 5)]
    assert story(json.loads(lrctl("history", "--surviving", "--json").stdout)) == kept
    assert sorted(story(daemon.ask({"op": "history"}))) == sorted([*kept, ("applied", 5), ("ended", 8)])
    assert "new [b]shard\\x1b list, by " in lrctl("history").stdout
    for text in " ", "x" * 1001:
        with pytest.raises(Refused, match="1 to 1,000 characters"):
            control.note(text)


def test_wait_ignores_the_past_and_outlives_the_daemon(daemon):
    earlier = Trainer(run="sweep-1")
    earlier.update()
    earlier.during(lambda: daemon.control.set(0.05))
    old = lrctl("wait", "applied", "lost", "--timeout", "0.3")
    assert (old.returncode, old.stdout) == (3, "")

    words = [BIN / "lrctl", "wait", "note", "--run", "late-*", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as waiting:
        assert "waits for one to start" in waiting.stderr.readline()
        daemon.kill()
        daemon.start()
        run = Trainer(run="late-1")
        run.update()
        for number in range(40):  # more than it reads at a time
            daemon.control.note(f"number {number}", run="late-1")
        event = json.loads(waiting.stdout.read())
    assert (waiting.returncode, event["run"], event["event"], event["text"]) == (
        0,
        "late-1",
        "note",
        "number 0",
    )


def test_wait_returns_at_once_for_a_state_that_has_come(daemon):
    run = Trainer()
    run.update(3)
    assert lrctl("wait", "ok", "--timeout", "0").stdout.startswith("train: ok at step")
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    assert lrctl("wait", "lost", "finished").stdout == "train: finished at step 3\n"
    assert "Did you mean 'finished'?" in lrctl("wait", "finishd").stderr
