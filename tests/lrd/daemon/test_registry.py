from contextlib import closing

import pytest

from lrd.daemon.registry import Registry
from lrd.daemon.store.journal import Journal
from support.daemons.pure import NOW, Steered


@pytest.fixture
def journal():
    with closing(Journal(None)) as journal:
        yield journal


def test_an_outlet_hears_each_event_once_and_only_after_its_commit(journal):
    heard = []
    registry = Registry(
        journal, NOW, [lambda news: heard.append((news.name, news.event in journal.history(news.run)))]
    )
    steered = Steered()
    steered.send("set", lr=0.5)
    registry.touch(steered.run)
    assert heard == []
    registry.save()
    registry.save()
    assert heard == [("started", True), ("accepted", True)]


def test_neither_a_broken_outlet_nor_an_unwritable_journal_silences_an_outlet(journal):
    heard = []
    registry = Registry(journal, NOW, [lambda news: 1 / 0, heard.append])
    journal._database.execute("PRAGMA query_only = ON")
    registry.touch(Steered().run)
    assert not registry.save()
    assert [news.name for news in heard] == ["started"]
