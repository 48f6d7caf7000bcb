import pytest

from lrd import Refused
from lrd._text import decode
from lrd.daemon.core import views
from lrd.daemon.core.file_lines import put_in_force
from lrd.daemon.core.signal_text import parse
from support.daemons.pure import NOW, Steered


@pytest.fixture
def steered():
    return Steered()


def save(steered, content):
    put_in_force(steered.run, parse(decode(content, "surrogateescape")), repr(content), None, NOW)
    return steered.update()


def test_an_edit_elsewhere_does_not_restart_a_ramp(steered):
    assert save(steered, b"set 0 --over 4\n") == 0.75
    assert save(steered, b"# why\nset 0.0 --over 4\nscale 0.5\n") == 0.25
    assert save(steered, b"") == 1


def test_one_bad_line_keeps_the_whole_edit_out(steered):
    save(steered, b"0.5\n")
    with pytest.raises(Refused, match="line 2: there is no group"):
        save(steered, b"0.25\n0.1 --group head\n")
    assert steered.update() == 0.5


def test_status_shows_what_the_file_outranks(steered):
    steered.send("set", lr=0.25)
    save(steered, b"0.5\n")
    steered.send("scale", factor=0.5)
    status = views.status(steered.run, [], NOW)
    assert (status.source, [one.state for one in status.overrides]) == (
        "file",
        ["active", "outranked", "pending"],
    )


@pytest.mark.parametrize(
    "text", ["# café\n0.5\n", "0.5 # café\n", '{"lr": 0.5} # café\n', "{'lr': 0.5} # é\n"]
)
def test_a_comment_may_be_saved_as_windows_1252(steered, text):
    assert save(steered, text.encode("cp1252")) == 0.5


@pytest.mark.parametrize(
    "text", ["0.5é", "0.5 --reason '#1 café'", '{"lr": 0.5, "reason": "#1 café"}', "{é}"]
)
def test_such_a_byte_elsewhere_is_named(steered, text):
    with pytest.raises(Refused, match=r"line 2: the byte 0xE9 is not UTF-8.*Save the file as UTF-8"):
        save(steered, f"# café\n{text}\n".encode("cp1252"))


def test_a_reserved_field_sets_no_rate(steered):
    with pytest.raises(Refused, match="line 1: this daemon cannot honour the reserved field 'knob'"):
        save(steered, b'{"lr": 0.01, "knob": "weight_decay"}\n')
