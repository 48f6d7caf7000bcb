"""`--run` given twice, or as a pattern."""

import json
import subprocess

from support.daemon import BIN, lrctl
from support.trainer import Trainer
from support.waiting import until


def started(*names):
    runs = {name: Trainer(run=name) for name in names}
    for run in runs.values():
        run.update()
    return runs


def test_a_change_reaches_each_run_that_is_meant_and_no_other(daemon):
    runs = started("a", "sweep-1", "sweep-2", "sweep-over", "other")
    runs.pop("sweep-over").hook.close()
    until(lambda: daemon.control.status("sweep-over").state == "finished")

    words = [
        "scale",
        "0.5",
        "--run",
        "a",
        "--run",
        "sweep-*",
        "--run",
        "sweep-1",
        "--run",
        "missing",
        "--json",
    ]
    with subprocess.Popen([BIN / "lrctl", *words], stdout=subprocess.PIPE) as command:
        until(lambda: command.poll() is not None, between=lambda: [run.update() for run in runs.values()])
        replies = [json.loads(line) for line in command.stdout]

    assert sorted((reply["run"], reply["outcome"]) for reply in replies) == [
        ("a", "applied"),
        ("missing", "refused"),
        ("sweep-1", "applied"),
        ("sweep-2", "applied"),
    ]
    assert command.returncode == 1
    assert [run.update() for run in runs.values()] == [0.05, 0.05, 0.05, 0.1]
    assert daemon.control.status("sweep-over").overrides == []


def test_a_hung_run_delays_neither_the_change_nor_the_line_of_another(daemon):
    hung, well = started("a-hung", "b-well").values()

    words = ["set", "0.01", "--run", "*", "--timeout", "200"]
    with subprocess.Popen([BIN / "lrctl", *words], stdout=subprocess.PIPE, text=True) as command:
        assert well.during(command.stdout.readline).startswith("b-well: applied at step")
        assert (well.update(), command.poll()) == (0.01, None)
        assert hung.during(command.stdout.readline).startswith("a-hung: applied at step 1")
    assert command.returncode == 0


def test_what_cannot_mean_several_is_refused_and_changes_nothing(daemon):
    runs = started("a", "b")
    for words, status, cause in [
        (["set", "0.01", "--run", "a", "--run", "swep-*"], 1, "no running run matches 'swep-*'"),
        (["set", "0.01", "--run", "a", "--run", ""], 1, "one --run is empty"),
        (["scale", "0", "--run", "a", "--group", "0", "--group", "1"], 2, "takes one --group"),
        (["export", "--run", "a", "--run", "b"], 2, "takes one --run"),
    ]:
        result = lrctl(*words)
        assert (result.returncode, cause in result.stderr) == (status, True)
    assert [daemon.control.status(name).overrides for name in runs] == [[], []]


def test_json_escapes_what_a_terminal_would_obey(daemon):
    run, reason = Trainer(), "café \x9b31m \u202eevil \x7f \U000e0041"
    run.update()
    run.during(lambda: daemon.control.set(0.01, reason=reason))
    for words in ["export"], ["history", "--json"], ["status", "--json"]:
        printed = lrctl(*words).stdout
        assert printed.replace("\n", "").isprintable()
        assert "café" in printed
        assert reason in json.dumps(json.loads(printed), ensure_ascii=False)
