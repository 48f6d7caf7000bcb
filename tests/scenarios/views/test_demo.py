import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.trainer import Trainer
from support.waiting import until

pytestmark = pytest.mark.trainers


@pytest.fixture
def demo(tmp_path):
    """Starts the demo, and checks afterwards that it left no process and no file."""
    scratch, folder = tmp_path / "scratch", tmp_path / "folder"
    scratch.mkdir()
    folder.mkdir()
    started = []

    def start(*missing, **environment):
        for module in missing:
            (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module named {module}')")
        own = {"TMPDIR": str(scratch), "HOME": str(folder), "PATH": "/nowhere", "PYTHONPATH": str(tmp_path)}
        process = subprocess.Popen(
            [sys.executable, "-m", "lrd.ctl", "demo"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=os.environ | own | environment,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    with pytest.raises(ProcessLookupError):  # nothing is left in its process group
        os.killpg(started[0].pid, signal.SIGKILL)
    assert [*scratch.iterdir(), *folder.iterdir()] == []


def children(process):
    with suppress(FileNotFoundError):
        return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return []


def test_it_rescues_a_real_run_and_leaves_the_users_own_alone(daemon, demo, train):
    train(daemon, Trainer(run="demo"), [None])
    own = {"LRD_RUN": "other", "LRD_ENDPOINT": f"ipc://{daemon.home}/lrd.sock", "LRD_KEY": "/no/key"}
    process = demo("numpy", "matplotlib", **own)
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")

    commands = [line for line in output.splitlines() if line.startswith("$ ")]
    assert [command.split()[2] for command in commands] == ["set", "'scale", "status", "clear"]
    assert re.findall(r"applied at step [\d,]+, (\S+ -> \S+)", output) == [
        "3.00e-01 -> 3.00e-02",
        "9.00e-03 -> 3.00e-03",
    ]
    assert "9.00e-03, by the signal file" in output
    early, spike, *rescued = map(float, re.findall(r"mean loss (\S+)", output))
    assert spike > 1.3 * early
    assert early > rescued[0] > rescued[1] > rescued[2]
    assert f"from {spike:.2f} to {rescued[2]:.2f}" in output
    assert re.search("rate ┌─+1─+2─+3─+┐", output)

    second_act = output.partition("Act two")[2]
    for words in "back to step 275: the loss rose", "scale 0.01", "end of scale", "a gradient was not finite":
        assert words in second_act
    unguarded, guarded, last = map(float, re.findall(r"([\d.]+) (?:unguarded|rescued)", second_act))
    assert last < guarded < 0.85 * unguarded
    assert "at the end: NaN unguarded" in second_act
    assert [event.event for event in daemon.control.history()] == ["started"]


def test_ctrl_c_while_it_starts_leaves_nothing(demo):
    process = demo()
    until(lambda: len(children(process)) == 2)
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 130)


def test_sigterm_while_it_trains_leaves_nothing(demo):
    process = demo()
    assert any("mean loss" in line for line in process.stdout)
    process.terminate()
    assert (process.communicate()[1], process.returncode) == ("", 143)


def test_a_trainer_that_cannot_start_is_explained(demo):
    process = demo("torch")
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "its trainer stopped: ModuleNotFoundError: No module named torch." in errors
    assert "Traceback" not in errors
