"""File events. They only prompt a rescan, which also runs every second, so losing them costs time alone."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import structlog
from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver, ObservedWatch

log = structlog.get_logger()

# Opens and reads are left out: the rescan would wake itself.
_EVENTS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.EventsLostEvent,
]


class Watcher(events.FileSystemEventHandler):
    """Wakes the main loop when a signal file may have changed.

    watchdog's thread calls `on_any_event`, and the main thread all the rest.
    """

    def __init__(self, signals: Path, wake: Callable[[], None]) -> None:
        self.problem: str | None = None
        self._signals = signals
        self._wake = wake
        self._names: frozenset[str] = frozenset()
        self._observer: BaseObserver | None = None
        self._watches: dict[Path, tuple[ObservedWatch, int]] = {}

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        names = (os.fsdecode(path).rpartition("/")[2] for path in (event.src_path, event.dest_path))
        if isinstance(event, events.EventsLostEvent) or any(
            name.endswith(".lr") or name in self._names for name in names
        ):
            self._wake()

    def watch(self, other_files: Iterable[Path]) -> None:
        """Watch the signals folder and the folders of `other_files`, also where one was made anew."""
        files = list(other_files)
        self._names = frozenset(path.name for path in files)
        try:
            with suppress(FileExistsError):
                self._signals.mkdir(mode=0o700, parents=True)
            self._sync({self._signals, *(path.parent for path in files)})
        except (OSError, RuntimeError) as error:
            if self.problem is None:
                log.warning("file_events_unavailable", cause=str(error), effect="files are read every second")
            self.problem = f"file events are unavailable ({error}), so a signal file takes up to 1 s to apply"
        else:
            self.problem = None

    def close(self) -> None:
        observer, self._observer, self._watches = self._observer, None, {}
        if observer is not None:
            observer.stop()
            observer.join(timeout=1)

    def _sync(self, folders: set[Path]) -> None:
        inodes = {}
        for folder in folders:
            with suppress(OSError, ValueError):
                inodes[folder] = folder.stat().st_ino
        if self._observer is None or not self._observer.is_alive():
            self.close()
            observer = Observer()
            observer.start()
            self._observer = observer
        working = {emitter.watch for emitter in self._observer.emitters if emitter.is_alive()}
        for folder, (watch, inode) in list(self._watches.items()):
            if inodes.get(folder) != inode or watch not in working:
                del self._watches[folder]
                with suppress(KeyError):
                    self._observer.unschedule(watch)
        for folder in inodes.keys() - self._watches.keys():
            watch = self._observer.schedule(self, str(folder), event_filter=_EVENTS)
            self._watches[folder] = watch, inodes[folder]
