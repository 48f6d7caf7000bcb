import pytest

from lrd.chain import Constant, File, Socket, Warmup
from lrd.daemon.core import tickets
from support.daemons.pure import Steered


@pytest.fixture
def steered():
    return Steered()


def test_a_command_is_pending_until_an_update_has_used_it(steered):
    stored = steered.send("set", lr=0.5)
    assert steered.reply(stored).outcome == "pending"
    assert tickets.still_open(steered.run, stored.ticket.request) is stored.ticket
    steered.update()
    reply = steered.reply(stored)
    assert (reply.outcome, reply.step, reply.previous_lr, reply.lr) == ("applied", 1, 1, 0.5)
    assert steered.run.record.tickets == []


def test_nobody_should_wait_for_a_trainer_that_is_gone(steered):
    ticket = steered.send("set", lr=0.5).ticket
    assert tickets.pending_reply(steered.run, ticket).patience == 10
    steered.run.record.state = "lost"
    assert tickets.pending_reply(steered.run, ticket).patience == 0


def test_a_later_start_is_scheduled(steered):
    stored = steered.send("set", lr=0.5, at="+5")
    steered.update()
    assert (steered.reply(stored).outcome, steered.reply(stored).step) == ("scheduled", 6)


def test_a_hidden_override_is_outranked():
    steered = Steered(Warmup(length=10), File(), Socket(), Constant())
    stored = steered.send("set", lr=0.5)
    steered.update()
    assert steered.reply(stored).outcome == "outranked"
    assert "the warmup link" in steered.reply(stored).message


def test_an_override_that_is_cleared_first_was_never_applied(steered):
    stored = steered.send("set", lr=0.5)
    steered.send("clear")
    steered.update()
    reply = steered.reply(stored)
    assert (reply.outcome, reply.cause) == ("refused", "set 0.5 was withdrawn before any update used it")


def test_the_trainers_refusal_reaches_the_operator(steered):
    stored = steered.send("set", lr=0.5, at=2)
    steered.step = 7
    steered.update()
    reply = steered.reply(stored)
    assert (reply.outcome, reply.cause) == ("refused", "step 2 is past: the run is at step 7")
    assert reply.remedy.startswith("Name a later step")
