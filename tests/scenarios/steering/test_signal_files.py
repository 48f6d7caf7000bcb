"""Signal files, from the bytes on disk to the rate in the weights."""

import os
import time

import pytest

from lrd import Refused
from lrd._text import decode
from lrd.daemon.core.signal_text import parse
from support.daemon import lrctl
from support.trainer import Trainer
from support.waiting import until

SPELLINGS = [
    *("5e-3", "0.005", "0,005", "5E-3", ".005", "+5e-3", "  5e-3  ", "'5e-3'", '"0.005"', "“5e-3”"),
    *("lr = 5e-3", "lr=5e-3", "lr: 5e-3", "LR : '5e-3'", "learning_rate: 5e-3", "Learning_Rate = 0,005"),
    *('{"lr": 5e-3}', '{"LR": "5e-3"}', '{\n  "learning_rate": 0.005\n}', "{'lr': 5e-3}", "---\nlr: 5e-3"),
    *("set 5e-3", "SET\t5e-3", "lrctl set 5e-3", "# why\n\n5e-3 # not more", "lr: 5e-3#tight"),
]
BAD = {
    "1,000": "ambiguous",
    "nan": "finite number",
    "1e999": "finite number",
    "-1e-4": "0 or more",
    "1_0": "finite number",
    "1e-": "finite number",
    "sclae 0.5": "Did you mean 'scale'",
    "scale 0.5 --ovr 3": "Did you mean '--over'",
    "scale 0.5 --over 0": "cannot be 0",
    "scale 0.5 --over 2ep": "steps_per_epoch",
    "0.01 --group head": "no group 'head'",
    "0.01 0.02": "one value",
    '{"lr": 1e-4': "not valid JSON",
    '{"lr": true}': "cannot be read",
    '{"rate": 1e-4}': "unknown key",
    "clear": "no meaning in a file",
    "follow missing.toml": "missing.toml",
    "0.01\n1e4": "--force",
    "#" * 70_000 + "\n0.01": "64 KiB",
    "scale 1\n" * 1001: "1,000 overrides",
    "\udc80\udc81": "UTF-8",
}


@pytest.fixture
def run(daemon):
    trainer = Trainer()
    trainer.update()
    return trainer


def problems(daemon):
    return daemon.control.status().problems


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_every_spelling_means_the_same(spelling, encoding):
    for ending in "\n", "\r\n":
        (line,) = parse(decode(f"{spelling}\n".replace("\n", ending).encode(encoding)))
        assert (line.draft.kind, line.draft.value, line.key) == ("set", 0.005, "set 5e-3 #1")


def test_each_spelling_reaches_the_weights(daemon, run):
    for content, rate in [
        (b"1e-4\n", 1e-4),
        (b"lr: 2e-4\r\n", 2e-4),
        ('{"lr": 3e-4}\r\n'.encode("utf-16"), 3e-4),
        ("learning_rate: '0,005'\n".encode("utf-8-sig"), 0.005),
        (b"0.02\nscale 0.5  # later lines lie on top\n", 0.01),
        (b"scale 0.5\nscale 0.5\n", 0.025),
    ]:
        run.write(daemon.signal_file(), content)
        assert run.update() == rate


def test_a_bad_file_changes_nothing_and_says_why(daemon, run):
    run.write(daemon.signal_file(), "0.02\n")
    for content, cause in BAD.items():
        draft = daemon.home / "draft"
        draft.write_bytes(f"{content}\n".encode(errors="surrogateescape"))
        draft.replace(daemon.signal_file())
        until(lambda: any(cause in p and "Nothing changed" in p for p in problems(daemon)))  # noqa: B023
        assert run.update() == 0.02
        until(lambda: any(cause in line["message"] for line in daemon.log("override_refused")[-1:]))  # noqa: B023
    run.write(daemon.signal_file(), "0.03\n")
    assert (run.update(), problems(daemon)) == (0.03, [])


def test_a_fifo_or_a_folder_in_place_of_the_file_stops_nothing(daemon, run):
    os.mkfifo(daemon.signal_file())
    until(lambda: "not a regular file" in str(problems(daemon)))
    daemon.signal_file().unlink()
    daemon.signal_file().mkdir()
    run.send(daemon.control.set, 0.02)
    assert run.update() == 0.02


def test_a_half_written_number_is_never_used(daemon):
    run = Trainer(lr=1.0)  # so that the guard would let "1" through
    run.update()
    run.optimizer.param_groups[0]["lr"] = 0.5
    with daemon.signal_file().open("w") as file:
        print("1", end="", file=file, flush=True)
        pause_ends = time.monotonic() + 0.2
        until(lambda: time.monotonic() > pause_ends, between=run.update)
        file.write("e-4\n")
    until(lambda: run.update() == 1e-4)
    assert set(run.rates[1:]) == {0.5, 1e-4}


def test_text_without_a_newline_applies_once_it_rests_and_the_end_of_a_file_too(daemon, run):
    run.write(daemon.signal_file(), "1e-4")
    assert run.update() == 1e-4
    run.write(daemon.signal_file(), "")
    assert run.update() == 0.1
    run.write(daemon.signal_file(), "1e-4\n")
    assert run.update() == 1e-4
    run.receive(daemon.signal_file().unlink)
    assert run.update() == 0.1


def test_an_editor_that_renames_and_rewrites_makes_one_change(daemon, run):
    path = daemon.signal_file()
    run.write(path, "0.02\n")
    run.update()
    path.rename(f"{path}~")
    pause_ends = time.monotonic() + 0.2
    until(lambda: time.monotonic() > pause_ends, between=run.update)
    path.write_text("0.03\n")
    until(lambda: run.update() == 0.03)
    assert set(run.rates[1:]) == {0.02, 0.03}
    assert [e.lr for e in daemon.control.history() if e.event == "applied"] == [0.02, 0.03]


def test_touching_respelling_or_restarting_never_restarts_a_ramp(daemon, run):
    path = daemon.signal_file()
    run.write(path, "set 0 --over 10\n")
    run.update(2)
    run.receive(path.touch)
    run.update(2)
    run.write(path, "# same thing\nscale 1\nLR = 0.0 --over=10 --reason later\n")
    run.update(2)
    daemon.kill()
    run.receive(daemon.start)
    run.update(5)
    assert run.rates[1:] == pytest.approx([0.1 * (1 - k / 10) for k in range(1, 11)] + [0])


def test_a_relative_start_is_resolved_once_and_a_past_one_has_started(daemon, run):
    run.update(9)
    run.write(daemon.signal_file(), "scale 0.5 --at +3\n")
    run.update(2)
    run.write(daemon.signal_file(), "scale 0.5 --at +3\nscale 0 --at 4 --over 20\n")
    run.update(2)
    assert run.rates[10:] == pytest.approx([0.1, 0.1, 0.1 * (1 - 9 / 20), 0.05 * (1 - 10 / 20)])


def test_a_window_that_ran_out_stays_over_while_its_line_stays(daemon, run):
    run.write(daemon.signal_file(), "0.02 --for 2\n")
    run.update(3)
    daemon.kill()
    run.receive(daemon.start)
    run.write(daemon.signal_file(), "0.02 --for 2\nscale 0.5\n")
    run.update()
    assert run.rates[1:] == [0.02, 0.02, 0.1, 0.05]


def test_a_file_that_is_there_first_steers_the_first_update(daemon):
    path = lrctl("path", "--run", "train").stdout.strip()
    assert path == str(daemon.signal_file())
    daemon.signal_file().write_text("0.02\n")
    assert Trainer().update() == 0.02


def test_the_guard_holds_against_a_file_that_is_there_first(daemon, caplog):
    daemon.signal_file().write_text("1e4\n")
    assert Trainer().update() == 0.1
    assert "Did you mean 1e-4?" in caplog.text


def test_clear_retires_the_file(daemon, run):
    run.write(daemon.signal_file(), "0.02\n")
    run.update()
    reply = run.during(daemon.control.clear)
    assert run.update() == 0.1
    assert [path.name for path in daemon.signal_file().parent.iterdir()] == ["train.lr.cleared"]
    assert "train.lr.cleared" in reply.notes[0]
    run.write(daemon.signal_file(), "0.02\n")
    assert run.update() == 0.02


def test_a_file_elsewhere_is_left_alone_and_ignored_until_it_changes(daemon, tmp_path):
    path = tmp_path / "not yet there" / "rate.txt"
    run = Trainer(signal_file=path)
    run.update()
    path.parent.mkdir()
    run.write(path, "0.02\n")
    assert run.update() == 0.02
    run.during(daemon.control.clear)
    path.touch()
    daemon.kill()
    run.receive(daemon.start)
    assert (run.update(), path.read_text()) == (0.1, "0.02\n")
    assert "ignored until its content changes" in problems(daemon)[0]
    run.write(path, "0.03\n")
    assert run.update() == 0.03


def test_a_swapped_link_is_followed_as_in_a_config_map(daemon, tmp_path):
    for version, rate in ("v1", 0.02), ("v2", 0.03):
        (tmp_path / version).mkdir()
        (tmp_path / version / "lr").write_text(f"{rate}\n")
    (tmp_path / "..data").symlink_to("v1")
    (tmp_path / "lr").symlink_to("..data/lr")
    run = Trainer(signal_file=tmp_path / "lr")
    assert run.update() == 0.02
    (tmp_path / "..new").symlink_to("v2")
    run.receive(lambda: (tmp_path / "..new").replace(tmp_path / "..data"))
    assert run.update() == 0.03


def test_a_deleted_signals_folder_comes_back(daemon, run):
    daemon.signal_file().parent.rmdir()
    until(daemon.signal_file().parent.is_dir)
    run.write(daemon.signal_file(), "0.02\n")
    assert run.update() == 0.02


def test_without_file_events_the_rescan_applies_the_file_with_one_warning(stopped_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from watchdog.observers import Observer\n"
        "def refuse(*args, **kwargs):\n"
        "    raise OSError(24, 'inotify instance limit reached')\n"
        "Observer.schedule = refuse\n"
    )
    daemon = stopped_daemon.start(PYTHONPATH=str(tmp_path))
    run = Trainer()
    run.update()
    for rate in 0.02, 0.03:
        run.write(daemon.signal_file(), f"{rate}\n")
        assert run.update() == rate
    assert len(until(lambda: daemon.log("file_events_unavailable"))) == 1
    assert "up to 1 s" in problems(daemon)[0]


def test_the_signals_folder_can_be_moved(stopped_daemon, tmp_path):
    stopped_daemon.start("--signals", tmp_path / "mine")
    (tmp_path / "mine" / "train.lr").write_text("0.02\n")
    assert Trainer().update() == 0.02


def test_a_line_can_follow_a_schedule_that_is_read_once(daemon, run):
    schedule = daemon.signal_file().with_name("decay.toml")
    schedule.write_text('lr = 0.2\n[[chain]]\nkind = "exponential"\ngamma = 0.5\n')
    run.write(daemon.signal_file(), "follow decay.toml\n")
    run.update()
    schedule.unlink()
    run.write(daemon.signal_file(), "follow decay.toml\nscale 0.5\n")
    run.update()
    assert run.rates[1:] == [0.1, 0.025]


def test_a_fresh_start_inherits_no_file_unless_it_was_written_since(daemon, run, caplog):
    run.write(daemon.signal_file(), "0.02\n")
    run.update()
    run.hook.close()
    second = Trainer()
    assert second.update() == 0.1
    assert "left its signal file behind" in caplog.text
    second.write(daemon.signal_file(), "0.02\n")
    second.update()
    second.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    daemon.signal_file().write_text("0.02\n")
    assert Trainer().update() == 0.02


def test_a_forgotten_run_leaves_no_file_for_the_next(daemon, run):
    run.write(daemon.signal_file(), "0.02\n")
    run.update()
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    daemon.control.forget("train")
    assert Trainer().update() == 0.1


def test_a_folder_is_refused_as_a_signal_file(tmp_path):
    with pytest.raises(Refused, match="cannot be a signal file"):
        Trainer(signal_file=tmp_path)
