import math
import random
from itertools import islice

import msgspec
import pytest

from lrd_client._rescue.cuts import Memory
from lrd_client._rescue.orders import Damage, GiveUp, Keep, NonFinite, Reading, Rewind, Scale, StandDown
from lrd_client._rescue.policy import Policy
from lrd_client._rescue.snapshot_index import SnapshotIndex, SnapshotInfo
from support import curves

LEAP = 1e6  # damage that a look sees


class World:
    """A made-up run that obeys the policy. Its weights are one number: the loss that their damage adds."""

    def __init__(self, harm=lambda step, factor: 0, data=lambda step: 0, snapshots=4, every=25):
        self.policy, self.harm, self.data = Policy(snapshots, every), harm, data
        self.damage, self.factor, self.step, self.orders = 0, 1, 0, []
        self.kept, self.chance = {0: 0}, random.Random(0)
        self.rate = 1
        self.policy.keep(0)

    def run_to(self, last):
        while self.step < last and not self.policy.is_over:
            loss = (
                curves.language(self.step) + self.chance.gauss(0, 0.05) + self.damage + self.data(self.step)
            )
            if not (self.policy.withholds or math.isnan(loss)):
                self.damage += self.harm(self.step, self.factor)
            self.step += 1
            bad = math.isnan(loss)
            damage = Damage("a weight leapt") if self.damage >= LEAP else None
            reading = Reading(
                self.step - 1,
                None if bad else loss,
                None,
                self.rate * self.factor,
                bad,
                self.step - 1,
                damage,
            )
            for order in self.policy.decide(self.step, reading):
                self.orders.append((self.step, order))
                if isinstance(order, Keep):
                    self.kept[self.step] = self.damage
                elif isinstance(order, Rewind):
                    self.damage = self.kept[order.to_step]
                elif isinstance(order, Scale):
                    self.factor = order.factor
            self.kept = {step: self.kept[step] for step in self.policy.kept.steps}
        return self

    def all(self, kind):
        return [(step, order[0]) for step, order in self.orders if isinstance(order, kind)]

    @property
    def factors(self):
        return [factor for _, factor in self.all(Scale)]


# A spike that would heal, and a jump with no rate to explain it, are rewound by design.
@pytest.mark.parametrize("name", sorted(curves.HEALTHY.keys() - {"a spike that heals", "restarts near 0"}))
def test_a_healthy_curve_gets_snapshots_and_nothing_else(name):
    policy = Policy(4, 25)
    for step, loss, norm in islice(curves.made_up(curves.HEALTHY[name], 0), 3500):
        assert policy.decide(step + 1, Reading(step, loss, norm, looked=step)) in ([], [Keep()])
    assert len(policy.kept) == 4


def test_a_warm_restart_is_no_trouble():
    policy = Policy(4, 25)
    for step, loss, _ in islice(curves.made_up(curves.HEALTHY["restarts near 0"], 0), 2500):
        assert policy.decide(step + 1, Reading(step, loss, rate=curves.cycle(step, 2000))) in ([], [Keep()])


@pytest.mark.parametrize("onset", range(495, 526, 3))
def test_damage_is_rewound_once_with_no_cut_even_if_a_snapshot_holds_it(onset):
    world = World(lambda step, factor: 0.25 * (onset <= step < onset + 4)).run_to(900)
    [(when, to_step)] = world.all(Rewind)
    assert onset - 40 < to_step <= onset < when < onset + 30
    assert (world.damage, world.factors) == (0, [])


def test_trouble_that_returns_halves_the_rate_and_calm_eases_it_off():
    world = World(lambda step, factor: 500 <= step < 532).run_to(900)
    assert world.factors == [0.5, 0.25, 0.5, 1]
    assert world.damage == 0


def test_easing_waits_ever_longer_if_it_brings_the_trouble_back():
    world = World(lambda step, factor: step >= 500 and factor > 0.2).run_to(1400)
    assert world.factors == [0.5, 0.25, 0.125, 0.25, 0.125, 0.25, 0.125]
    assert world.damage == 0


@pytest.mark.parametrize(("rate", "factors"), [(10, [0.5, 0.25]), (50, [0.02])])
def test_a_cut_ends_at_once_when_the_rate_that_caused_it_is_gone(rate, factors):
    world = World(lambda step, factor: step >= 500 and world.rate * factor > 3).run_to(500)
    world.rate = rate
    assert world.run_to(700).factors == factors
    world.rate = 1
    assert world.run_to(702).factor == 1


def test_accidents_cut_nothing_but_damage_that_builds_up_does():
    accidents = World(lambda step, factor: LEAP * (step in (500, 530, 560))).run_to(700)
    assert (len(accidents.all(Rewind)), accidents.factors, accidents.damage) == (3, [], 0)
    world = World(lambda step, factor: (step >= 500 and factor > 0.5) * (1 + 200 * world.damage))
    assert (world.run_to(560).factors, world.damage) == ([0.5], 0)


def test_a_loss_that_a_cut_had_lowered_may_rise_again_when_it_is_eased():
    world = World(lambda step, factor: 500 <= step < 532, data=lambda step: -0.5 * (world.factor < 1))
    assert world.run_to(900).factors == [0.5, 0.25, 0.5, 1]


def test_a_cut_is_not_eased_to_a_rate_that_only_ever_did_harm():
    world = World(lambda step, factor: 500 <= step < 1000 and factor > 0.2).run_to(500)
    world.rate = 16
    assert world.run_to(1000).factors == [0.5, 0.25, 0.125]
    world.rate = 7  # a schedule that decays must not be undone by easing
    assert world.run_to(1200).factor == 0.125
    world.rate = 1
    assert world.run_to(1400).factor == 1


def test_a_leap_of_the_rate_is_undone_while_the_schedule_goes_on():
    world = World(lambda step, factor: world.rate * factor > 10)
    world.run_to(1003).rate = 50
    for step in range(1003, 2000):
        world.run_to(step).rate *= 0.998
    assert (len(world.all(Rewind)), world.factors, world.damage) == (1, [pytest.approx(0.02, rel=0.1)], 0)


@pytest.mark.parametrize(("length", "rewinds"), [(30, [1000]), (500, [])])
def test_a_little_harm_from_a_leap_of_the_rate_is_rewound_only_once_the_rate_is_back(length, rewinds):
    world = World(lambda step, factor: 0.03 * (1010 <= step < 1020))
    world.run_to(1010).rate = 50
    world.run_to(1010 + length).rate = 1
    assert [to_step for _, to_step in world.run_to(1600).all(Rewind)] == rewinds
    assert world.factors == []


def test_a_new_phase_with_its_own_rate_is_given_time():
    world = World(data=lambda step: step >= 500 and 3 * 0.97 ** (step - 500))
    world.run_to(500).rate = 25
    assert {type(order) for _, order in world.run_to(800).orders} == {Keep}


def test_a_leap_that_is_only_partly_taken_back_has_its_cut_eased():
    world = World(lambda step, factor: world.rate * factor > 10)
    world.run_to(500).rate = 64
    world.run_to(600).rate = 2
    assert world.run_to(1000).factor == 1


def test_the_cut_of_a_leap_late_in_a_decay_ends_with_the_leap():
    world = World(lambda step, factor: step > 900 and world.rate * factor > 1)
    world.run_to(500).rate = 0.045
    world.run_to(1000).rate *= 50
    assert world.run_to(1030).factor == 0.02
    world.rate = 0.045
    assert world.run_to(1032).factor == 1


def test_a_leap_of_the_rate_that_does_no_harm_is_left_alone():
    world = World().run_to(1010)
    world.rate = 50
    assert {type(order) for _, order in world.run_to(1200).orders} == {Keep}
    assert world.policy.kept[-1].step > 1170


def test_a_leap_that_may_end_a_warm_up_is_only_halved():
    world = World(lambda step, factor: 3 * (world.rate * factor > 30))
    world.run_to(60).rate = 50
    assert world.run_to(200).factors == [0.5]


@pytest.mark.parametrize(
    ("data", "is_tried"),
    [
        (lambda since: 3 * (since < 20), False),
        (lambda since: 3 * 0.97**since, False),
        (lambda since: 3, True),
        (lambda since: 1e4 * 0.97**since, True),
    ],
    ids=["it passes", "it is being learnt", "it stays", "it falls from ruin"],
)
def test_a_jump_that_nothing_explains_is_given_time(data, is_tried):
    world = World(data=lambda step: step >= 500 and data(step - 500))
    assert not world.run_to(524).all(Rewind)
    assert bool(world.run_to(700).all(Rewind)) == is_tried


def test_slow_harm_after_a_rewind_does_not_become_usual():
    world = World(lambda step, factor: (step >= 500) * {1: 1, 0.5: 0.2, 0.25: 0.01}.get(factor, 0)).run_to(
        1500
    )
    assert world.factor == 0.125
    assert world.damage < 0.3


def test_hard_batches_in_a_trial_do_not_end_the_cuts_of_a_rate_that_is_far_too_high():
    world = World(lambda step, factor: (step >= 500 and factor > 0.1) * factor).run_to(500)
    world.rate, world.data = 16, lambda step: world.policy.withholds and world.factor == 0.5
    assert world.run_to(1000).factors == [0.5, 0.25, 0.125, 0.0625]
    assert (world.policy.memory.new_data, world.damage) == ((), 0)


def test_data_that_changes_under_too_high_a_rate_is_accepted_once_the_rate_is_sound():
    world = World(lambda step, factor: step >= 500 and factor > 0.25, lambda step: 2 * (step >= 515))
    world.run_to(500).rate = 8
    assert world.run_to(1000).factors == [0.5, 0.25]
    assert (len(world.policy.memory.new_data), world.damage) == (1, 0)


def test_troubles_far_apart_cut_nothing():
    world = World(lambda step, factor: 5 * (step in (500, 1000, 1500))).run_to(1800)
    assert (len(world.all(Rewind)), world.factors) == (3, [])


@pytest.mark.parametrize("rate_rises", [True, False])
def test_a_slow_rise_is_rewound_only_under_a_rising_rate(rate_rises):
    world = World(lambda step, factor: 0.002 * (step > 2000))
    for step in range(2000, 3200, 10):
        world.run_to(step).rate *= 1.012 if rate_rises else 1
    assert bool(world.all(Rewind)) == rate_rises


def test_with_no_end_to_an_opinion_it_stands_down_with_the_better_weights():
    world = World(lambda step, factor: 5 * (step >= 500))
    while not world.all(StandDown):
        assert world.run_to(world.step + 1).step < 700
    assert (world.damage, world.factor) == (0, 1)
    rewinds = world.all(Rewind)
    assert (world.run_to(2500).all(Rewind), world.all(GiveUp), world.step) == (rewinds, [], 2500)
    world.harm = lambda step, factor: LEAP * (step == 2510)
    assert len(world.run_to(2530).all(Rewind)) == len(rewinds) + 1


@pytest.mark.parametrize("delay", [0, 2, 20, 27])
def test_a_new_stage_makes_a_higher_loss_usual_even_during_a_trial(delay):
    world = World(data=lambda step: 5 * (step >= 500)).run_to(500 + delay)
    weights = world.policy.kept[-1].step
    orders = world.policy.decide(world.step, Reading(world.step - 1, new_stage=True))
    assert [order.to_step for order in orders if isinstance(order, Rewind)] == (
        [weights] if delay == 27 else []
    )
    earlier = len(world.all(Rewind))
    assert (len(world.run_to(900).all(Rewind)), earlier) == (earlier, delay == 27)
    world.harm = lambda step, factor: 20 * (step == 900)
    assert (len(world.run_to(930).all(Rewind)), world.damage) == (earlier + 1, 0)


def test_changed_data_keeps_the_newer_weights_and_cuts_nothing():
    world = World(data=lambda step: 2 * (step >= 500)).run_to(1500)
    (aside, _), (_, back_to) = world.all(Rewind)
    assert (back_to, world.factors) == (aside, [])


def test_changed_data_keeps_the_restored_weights_if_they_are_better():
    world = World(lambda step, factor: 3 * (step == 500), lambda step: 2 * (step >= 500)).run_to(1500)
    assert (len(world.all(Rewind)), world.damage, world.factors) == (1, 0, [])


def test_data_that_comes_and_goes_is_judged_twice_and_no_more():
    world = World(data=lambda step: 2 * (step > 500 and step % 200 < 60)).run_to(2200)
    assert len(world.all(Rewind)) <= 4
    assert world.factors == []


@pytest.mark.parametrize("period", [40, 100, 400])
@pytest.mark.parametrize("length", [4, 7, 8, 11])
def test_a_few_hard_batches_in_each_epoch_never_get_the_rate_cut(period, length):
    world = World(data=lambda step: 2 * (step >= 500 and step % period < length)).run_to(2500)
    assert len(world.all(Rewind)) <= 4
    assert (world.step, world.factor) == (2500, 1)


@pytest.mark.parametrize(("length", "rewinds"), [(9, 0), (10, 1), (60, 1)])
def test_nan_batches_are_non_finite_from_the_tenth_on(length, rewinds):
    world = World(data=lambda step: math.nan if 500 <= step < 500 + length else 0).run_to(900)
    assert len(world.all(Rewind)) == len(world.all(NonFinite)) == rewinds
    assert (world.step, world.factors) == (900, [])


@pytest.mark.parametrize(
    "trouble",
    [
        {"harm": lambda step, factor: LEAP * (step >= 500)},
        {"harm": lambda step, factor: math.nan if step >= 500 else 0},
        {"data": lambda step: math.nan if step >= 500 else 0},
    ],
)
def test_with_proof_and_no_end_to_it_the_last_good_snapshot_is_put_back(trouble):
    world = World(**trouble).run_to(1000)
    assert len(world.all(GiveUp)) == 1
    assert len(world.all(Rewind)) <= 10
    assert (world.damage, world.policy.withholds) == (0, True)


@pytest.mark.parametrize(("snapshots", "every"), [(2, 1), (2, 25), (3, 3), (8, 200)])
def test_any_number_and_spacing_keeps_a_sound_snapshot(snapshots, every):
    world = World(lambda step, factor: 5 * (step in (601, 1203)), snapshots=snapshots, every=every)
    assert max(len(world.run_to(step).kept) for step in range(1500)) <= snapshots
    assert (len(world.all(Rewind)), world.damage) == (2, 0)


def test_older_snapshots_lie_ever_further_apart():
    kept, reach = SnapshotIndex(4, 25), []
    for step in range(0, 5000, 25):
        kept.add(SnapshotInfo(step, None, None), kept[-1] if kept else None)
        reach.append(step - kept[0].step)
    assert kept.steps[-2:] == (4950, 4975)
    assert min(reach[20:]) >= 100


def test_its_memory_survives_json():
    memory = World(lambda step, factor: step >= 500).run_to(540).policy.memory
    assert memory.factor < 1
    assert msgspec.json.decode(msgspec.json.encode(memory), type=Memory) == memory
