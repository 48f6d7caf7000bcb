import copy
import math
import threading
from types import SimpleNamespace

import pytest
import torch

from lrd import Refused
from lrd.chain import Chain, Keyframes, Torch
from lrd.chain._data import from_data, to_data
from lrd_client._aids import keyframe_lr
from lrd_client._aids.keyframe_lr import KeyframeLR

FRAMES = [[0.25, 0.4], "cos", {"position": "end", "lr": 0.1}]


def shrink(last_lr, start_frame, end_frame, position, scheduler):
    return last_lr / 2


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=500.0)
    monkeypatch.setattr(keyframe_lr, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def sgd(*lrs):
    groups = [{"params": [torch.zeros(1, dtype=torch.float64)], "lr": lr} for lr in lrs or [1.0]]
    return torch.optim.SGD(groups)


def train(scheduler, steps):
    """The rates that the first weight felt."""
    weight, rates = scheduler.optimizer.param_groups[0]["params"][0], []
    for _ in range(steps):
        weight.zero_().grad = torch.ones_like(weight)
        scheduler.optimizer.step()
        scheduler.step()
        rates.append(-weight.item())
    return rates


def test_a_function_gets_the_last_rate_its_frames_and_the_position():
    calls = []

    def spy(last_lr, start_frame, end_frame, position, scheduler):
        calls.append((last_lr, start_frame, end_frame, position, scheduler.end, scheduler.last_epoch))
        return last_lr + 1

    assert train(KeyframeLR(sgd(), [[0.25, 2], spy, [1, 9]], end=4), 6) == [0, 2, 3, 4, 9, 9]
    ends = {"position": 0.25, "lr": 2}, {"position": 1, "lr": 9}
    assert calls == [(2, *ends, 0.5, 4, 2), (3, *ends, 0.75, 4, 3)]


def test_a_function_of_the_last_rate_gives_the_same_rates_in_any_order():
    schedule = Chain([Keyframes([[0, 1], shrink], end=40, units="steps")])._bind(None)
    steps = [30, 3, 4, 3, 2, 39, 0]
    assert [schedule.rate(step) for step in steps] == [0.5**step for step in steps]


def test_a_look_from_another_thread_makes_the_training_thread_replay_nothing():
    calls = []

    def counted(last_lr, *_):
        calls.append(threading.current_thread())
        return last_lr

    schedule = Chain([Keyframes([[0, 1], counted], end=100)])._bind(None)
    schedule.rate(50)
    other = threading.Thread(target=schedule.rate, args=[3])
    other.start()
    other.join()
    schedule.rate(51)
    assert calls.count(threading.current_thread()) == 51


@pytest.mark.parametrize(
    ("answer", "rate"), [(lambda: 1 / 0, 0.5), (lambda: math.nan, 0.5), (lambda: None, 0.5), (lambda: -1, 0)]
)
def test_a_faulty_function_never_stops_the_run_and_is_reported_once(answer, rate, caplog):
    schedule = Chain([Keyframes([[0, 1], lambda *_: answer()], end=10)])._bind(None)
    assert schedule.rate(5) == rate
    assert len(caplog.records) == 1
    assert "a keyframe transition" in schedule.rules[-1].note(5)


def test_a_faulty_lambda_holds_its_last_good_rate(caplog):
    schedule = Chain([Torch("LambdaLR", [lambda step: [1, 0.5][step]])], lr=1)._bind(None)
    assert [schedule.rate(step) for step in range(4)] == [1, 0.5, 0.5, 0.5]
    assert "IndexError" in caplog.text


@pytest.mark.parametrize("link", [Keyframes([shrink], 10), Torch("LambdaLR", [math.exp])])
def test_a_function_is_saved_by_name_and_never_loaded(link):
    with pytest.raises(Refused, match=r"was the Python function '(shrink|exp)'"):
        from_data(to_data(Chain([link])))


def test_frames_and_end_take_units():
    by_step = Keyframes([["1ep", 1], ["50%", 1]], units="steps")
    by_share = Keyframes([["10%", 1], [0.5, 1]], end="10ep")
    for link in by_step, by_share:
        chain = Chain([link], steps_per_epoch=10, total_steps=100)
        assert [chain.rate(step) for step in (5, 30, 75)] == [0.5, 1, 0.5]
    assert Keyframes([[0, 1]], "1.5h", "time").end == 5400


@pytest.mark.parametrize(
    ("frames", "settings", "message"),
    [
        ([], {}, "frames is empty"),
        ([[0, 1], "coss"], {}, r"frames\[1\]: unknown transition 'coss'. Did you mean 'cos'"),
        (["cos", "linear"], {}, "second transition in a row"),
        ([[0.5, 1], [0.2, 1]], {}, "out of order"),
        ([["end", 1], [0.2, 1]], {}, "out of order"),
        ([[50, 1]], {}, "positions run from 0 to 1"),
        ([[500, 1]], {"units": "steps"}, "lies past end"),
        ([[0, -1]], {}, "lr must be 0 or more"),
        ([[0, 1, 2]], {}, "is no frame"),
        ([{"position": 0}], {}, "lr is missing"),
        ([{"position": 0, "lr": 1, "transition": "cos"}], {}, "takes no other key"),
        ([lambda position: 1], {}, "wrong arguments"),
        ([[0, 1]], {"end": 0}, "less than one step"),
        ([[0, 1]], {"end": "3ep"}, "plain numbers"),
        ([[0, 1]], {"end": "100%", "units": "time"}, "must be a duration"),
        ([[0, 1]], {"units": "seconds"}, "unknown units"),
    ],
)
def test_bad_frames_are_refused_before_training(frames, settings, message):
    with pytest.raises(Refused, match=message):
        KeyframeLR(sgd(), frames, **{"end": 100} | settings)


def test_the_scheduler_gives_the_links_rates_and_leaves_the_frames_alone():
    frames = copy.deepcopy(FRAMES)
    chain = Chain([Keyframes(FRAMES, end=20)])
    assert train(KeyframeLR(sgd(), frames, end=20), 25) == [chain.rate(step) for step in range(25)]
    assert frames == FRAMES


def test_groups_keep_their_ratio_even_when_added_later():
    scheduler = KeyframeLR(sgd(0.1, 0.4), [[0, 2], ["end", 2]], end=10)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.2})
    train(scheduler, 1)
    assert scheduler.get_last_lr() == [0.5, 2, 1]


def test_sampling_does_not_disturb_the_run():
    scheduler = KeyframeLR(sgd(), [[0, 1], shrink], end=8)
    rates = train(scheduler, 2)
    assert scheduler.sample_lrs(4) == [1, 0.5, 0.25, 0.125]
    assert rates + train(scheduler, 2) == [1, 0.5, 0.25, 0.125]


def test_print_frames_shows_the_implied_frames(capsys):
    KeyframeLR(sgd(), [[5, 0.5], "cos"], end=9, units="steps").print_frames()
    assert capsys.readouterr().out.splitlines() == [
        "{'position': 0, 'lr': 0.0}",
        "{'transition': 'linear'}",
        "{'position': 5, 'lr': 0.5}",
        "{'transition': 'cos'}",
        "{'position': 9, 'lr': 0.0}",
    ]


@pytest.mark.parametrize("frames", [FRAMES, [[0.1, 1], shrink]])
@pytest.mark.parametrize("saved_at", [0, 7, 22])
def test_a_resumed_scheduler_gives_the_uninterrupted_rates(frames, saved_at, through_a_file):
    first, second, straight = (KeyframeLR(sgd(), frames, end=20) for _ in range(3))
    rates = train(first, saved_at)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert rates + train(second, 25 - saved_at) == train(straight, 25)


def test_elapsed_time_survives_a_resume_and_the_pause_does_not_count(clock, through_a_file):
    frames = [[0, 0], ["end", 100]]
    first = KeyframeLR(sgd(), frames, end=100, units="time")
    clock.now += 25
    train(first, 1)
    state = through_a_file(first.state_dict())
    clock.now += 9000
    second = KeyframeLR(sgd(), frames, end=100, units="time")
    second.load_state_dict(state)
    clock.now += 25
    assert train(second, 2) == [25, 50]
    clock.now += 9000
    assert train(second, 2) == [50, 100]


def test_a_tensor_rate_stays_the_same_tensor():
    rate = torch.tensor(1.0)
    scheduler = KeyframeLR(sgd(rate), [[0, 0.5]], end=2)
    train(scheduler, 1)
    scheduler.load_state_dict(scheduler.state_dict())
    assert scheduler.optimizer.param_groups[0]["lr"] is rate
    assert rate == 0.25


def test_it_runs_inside_torchs_sequential_and_can_be_copied():
    optimizer = sgd()
    parts = [torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5), KeyframeLR(optimizer, [[0, 4]], end=4)]
    assert train(torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [2]), 4) == [0.5, 0.5, 4, 3]
    assert train(copy.deepcopy(parts[1]), 2) == [2, 1]
