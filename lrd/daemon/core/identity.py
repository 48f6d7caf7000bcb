"""Which run a trainer is, and what it is called. No I/O.

Nothing here depends on chance or on the process, so a start that is repeated gets the same answer.
"""

from collections.abc import Callable
from itertools import count
from typing import Protocol

from lrd import protocol
from lrd._errors import Refused
from lrd._steering.lineage import derived
from lrd.daemon.core.run import Record, Run
from lrd.protocol import Hello

Taken = Callable[[Run], bool]  # whether another live process trains that run


class Runs(Protocol):
    def by_lineage(self, lineage: str) -> Run | None: ...

    def by_name(self, name: str) -> Run | None: ...


def claimed(hello: Hello, runs: Runs) -> Run | None:
    """The run that the trainer says it continues. A restart from weights alone has only a name to go by."""
    return (runs.by_name(hello.name) if hello.weights_only else None) or runs.by_lineage(hello.lineage)


def newcomer(hello: Hello) -> Run:
    return Run(
        Record(hello.name, hello.lineage, hello.facts, forked_from=hello.forked_from, family=hello.family)
    )


def twin(original: Run, hello: Hello, runs: Runs, taken: Taken) -> Run:
    """The fork for a trainer that resumes `original` while another process still trains it."""
    parent, free = original.record.lineage, None
    for number in count():
        lineage = derived(parent, hello.first_step, number)
        if (run := runs.by_lineage(lineage)) is None:
            return free or Run(
                Record(hello.name, lineage, hello.facts, forked_from=parent, family=family(original))
            )
        if run.record.session == hello.session:
            return run
        free = free or (None if taken(run) else run)
    raise AssertionError("count() has no end")


def free_name(run: Run, hello: Hello, runs: Runs, taken: Taken) -> str:
    """The run's name, with a piece of its lineage added while another live process holds that name.

    A suffix lasts until the next start. It stays for good only where two unrelated runs were both named after
    their script: they would swap names whenever they came back in the other order.
    """
    lineage, wanted = run.record.lineage, run.name
    if hello.session != run.record.session and hello.name != wanted:
        holder = runs.by_name(hello.name)
        if hello.named or holder is None or are_kin(run, holder):
            wanted = hello.name
    stem = protocol.without_suffix(wanted, lineage)
    for name in (wanted, *(f"{stem[: 63 - size]}-{lineage[:size]}" for size in range(4, 17))):
        holder = runs.by_name(name)
        if holder is None or holder is run or not taken(holder):
            return protocol.run_name(name)
    raise Refused(f"every name for {wanted} is taken", "Give attach() another run=.")


def are_kin(one: Run, other: Run) -> bool:
    """Whether both stem from one start under their name, as a hung run and its replacement do."""
    return family(one) == family(other)


def family(run: Run) -> str:
    return run.record.family or run.record.lineage
