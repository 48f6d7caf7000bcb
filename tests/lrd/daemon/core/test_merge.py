"""The rule that merges a checkpoint with a daemon, on its own."""

import itertools
import random

from msgspec.structs import replace

from lrd._steering import endings, stack
from lrd.daemon.core.merge import Knowledge, merge
from support.daemons.pure import override


def side(*overrides, lines=(), ended=()):
    return Knowledge({each.id: each for each in overrides}, dict(lines), set(ended))


def stacked(knowledge, step):
    placed = [stack.placed(each, step) for each in knowledge.overrides.values()]
    return [each.id for each in sorted(placed, key=stack.height)]


def test_a_run_has_what_either_side_holds_less_what_either_knows_was_ended():
    cut = override("scale", 0.1, id="cut", start=5)
    stances = {"holds": side(cut), "ended": side(ended=["cut"]), "never saw": side()}
    for checkpoint, daemon, behind in itertools.product(stances, stances, [False, True]):
        merged = merge(stances[checkpoint], stances[daemon], 10, behind=behind)
        said = {checkpoint, daemon}
        assert ("cut" in merged.overrides) == ("holds" in said and "ended" not in said)
        assert ("cut" in merged.ended) == ("ended" in said)


def test_the_order_in_which_a_job_meets_its_daemons_makes_no_difference():
    chance = random.Random(1)
    pool = [override("scale", 0.5, id=f"o{start}", start=start) for start in range(12)]
    for _ in range(50):
        sides = [
            side(*chance.sample(pool, 5), ended=[each.id for each in chance.sample(pool, 2)]) for _ in "cABC"
        ]
        outcomes = set()
        for route in itertools.permutations([*sides[1:], sides[1]]):
            carried = sides[0]
            for daemon in route:
                carried = merge(carried, daemon, 20, behind=True)
            outcomes.add((tuple(stacked(carried, 20)), frozenset(carried.ended)))
        assert len(outcomes) == 1


def test_what_the_checkpoint_holds_goes_on_where_it_was():
    ramp = override("set", 0, id="ramp", over=100, start=800, origin=0.1, restacked=(800, 1))
    stale = replace(ramp, start=993, origin=0.07, restacked=None)
    assert merge(side(ramp), side(stale), 900, behind=True).overrides == {"ramp": ramp}


def test_what_only_the_daemon_holds_is_placed_as_after_a_rollback():
    window = override("scale", 0.5, id="window", start=950, duration=500, pinned=True)
    later, earlier = (
        override("set", 0.2, id="later", start=993),
        override("set", 0.3, id="earlier", start=700),
    )
    merged = merge(side(), side(earlier, window, later), 800, behind=False)
    starts = {key: each.start for key, each in merged.overrides.items()}
    assert starts == {"earlier": 700, "window": 950, "later": None}
    assert stacked(merged, 800) == ["earlier", "window", "later"]


def test_a_trainer_that_only_reconnects_moves_nothing():
    later = override("set", 0.2, id="later", start=993)
    assert merge(side(), side(later), None, behind=False).overrides == {"later": later}


def test_a_stored_command_arrives_after_those_of_another_daemon():
    stored = replace(override("set", 0.2, id="stored"), order=1)
    theirs = replace(override("set", 0.3, id="theirs", start=5), order=7)
    merged = merge(side(theirs), side(stored), 10, behind=True)
    assert merged.overrides["stored"].order > merged.overrides["theirs"].order


def test_a_line_that_two_daemons_read_counts_once_and_keeps_the_checkpoints_start():
    ours, theirs = (
        override("scale", 0.5, id=key, via="file", start=start) for key, start in [("a", 3), ("b", 7)]
    )
    merged = merge(
        side(theirs, lines={"scale 0.5": "b"}), side(ours, lines={"scale 0.5": "a"}), 10, behind=True
    )
    assert [(each.id, each.start) for each in merged.overrides.values()] == [("b", 7)]
    assert merged.lines == {"scale 0.5": "b"}


def test_a_line_added_under_another_daemon_keeps_its_place():
    top, added = (override("scale", 0.5, id=key, via="file", start=3) for key in ("top", "added"))
    checkpoint = side(added, top, lines={"first": "added", "second": "top"})
    merged = merge(checkpoint, side(top, lines={"second": "top"}), 10, behind=True)
    assert stacked(merged, 10) == ["added", "top"]


def test_a_day_of_setting_and_clearing_does_not_push_out_an_ending_that_another_daemon_needs():
    known = {"from another daemon": 1}
    for hour in range(24):
        known = endings.joined(known, {f"{hour}/{number}": 0 for number in range(200)})
    assert len(known) == endings.KEPT + 1
    assert {"from another daemon", "23/199"} <= known.keys()
