from lrd import Refused
from lrd.daemon.operators.waits import Until, Waits


def test_a_task_goes_on_when_it_is_ready_or_its_time_is_up():
    waits, reports, answers = Waits(), [], []

    def task():
        yield Until(lambda: bool(reports), 1000)
        yield Until(lambda: False, 0)
        return "done"

    waits.advance(task(), answers.append)
    waits.settle()
    assert answers == []
    reports.append("fresh")
    waits.settle()
    waits.settle()
    assert answers == ["done"]


def test_a_stopping_daemon_answers_everybody_even_if_one_is_refused():
    waits, answers = Waits(), []

    def task(refuse):
        yield Until(lambda: False, 1000)
        if refuse:
            raise Refused("too late")
        return "done"

    for refuse in True, False:
        waits.advance(task(refuse), answers.append)
    waits.settle(everything=True)
    assert (answers[0].cause, answers[1:]) == ("too late", ["done"])
