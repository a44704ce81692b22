"""A job's changes of status and its savepoints, in this process and in those before it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from flowlet.core.errors import StepError, message_of
from flowlet.core.masking import mask_text
from flowlet.core.rejects import shorten
from flowlet.core.status import ENDED, JobStatus
from flowlet.runtime.environment import Environment

from .timeline_file import TimelineFile

_KEPT_EVENTS = 200
_KEPT_SAVEPOINTS = 50
_KILLED = "its process ended without a stop, as by a kill or a power cut. This start found that out"
_CUT_SHORT = "it was cut short, without a last checkpoint"


class Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """The tags and fields of its subclasses are part of the stored format."""

    time_ms: int
    reason: str | None = None
    """In flowlet's own words and the names of steps and classes, so it holds nothing of a record."""
    message: str | None = None
    """That of the failure. It may quote a record, which `erase` could not reach in a file, so it is never stored."""

    @property
    def cause(self) -> str | None:
        return self.message or self.reason


class Event(Entry, frozen=True, kw_only=True, tag="status"):
    """The job's status changed."""

    status: JobStatus
    worker: int | None = None
    """If it is the status of one of several workers."""
    timed_out: bool = False
    """Whether it ends a stop that ran out of time."""
    killed: bool = False
    """Whether it stands for an end that nobody recorded. Its time is that of the next start."""


class SavepointEvent(Entry, frozen=True, kw_only=True, tag="savepoint"):
    """It is under way until it has a duration, and has failed if it has a reason."""

    path: str
    duration: float | None = None


_decoder = msgspec.json.Decoder(Event | SavepointEvent)


class Timeline:
    """Owns the latest entries, oldest first. Each is stored at once, while the job holds its state directory."""

    def __init__(self, environment: Environment) -> None:
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self.savepoints: deque[SavepointEvent] = deque(maxlen=_KEPT_SAVEPOINTS)
        self._environment = environment
        self._file: TimelineFile | None = None
        self._last_file: TimelineFile | None = None
        # The events since the job was entered, until there is a file for them.
        self._unstored: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._timeouts: list[str] = []

    def note_status(self, status: JobStatus, failure: BaseException | None, worker: int | None = None) -> None:
        if status is JobStatus.STARTING:
            self._unstored.clear()
            self._timeouts.clear()
        self.add(self._event(status, failure, worker))

    def note_timeout(self, what_is_left: str) -> None:
        """Of a stop. The event that ends the job will say so."""
        self._timeouts.append(what_is_left)

    def add(self, event: Event) -> None:
        self.events.append(event)
        if self._file is None:
            self._unstored.append(event)
        else:
            self._file.append(_line(event))

    @contextmanager
    def saving(self, place: object) -> Iterator[None]:
        stopwatch = self._environment.clock.stopwatch
        began, entry = stopwatch(), SavepointEvent(time_ms=self._environment.clock.now_ms(), path=str(place))
        self.savepoints.append(outcome := entry)
        try:
            yield
        except Exception as error:
            outcome = replace(entry, reason=_in_own_words(error), message=shorten(message_of(error)))
            raise
        except BaseException:
            outcome = replace(entry, reason="it was cancelled, and is either whole or absent")
            raise
        finally:
            with suppress(ValueError):
                self.savepoints.remove(entry)
            self._add_savepoint(replace(outcome, duration=stopwatch() - began))

    @contextmanager
    def stored_in(self, directory: Path, outcome: Callable[[], JobStatus]) -> Iterator[None]:
        """For the holder of the directory's lock, around the job's work.

        The job's end is stored here, ahead of its status: a standby takes the lock next, and would see a kill.
        """
        with closing(file := TimelineFile(directory, self._environment.log)):
            self._file = self._last_file = file
            end = None
            try:
                self._continue(file)
                yield
                end = self._event(outcome(), None)
            except Exception as error:
                end = self._event(JobStatus.FAILED, error)
                raise
            finally:
                self._file = None
                file.append(_line(end or replace(self._event(JobStatus.STOPPED, None), reason=_CUT_SHORT)))

    def _continue(self, file: TimelineFile) -> None:
        """What is stored takes the place of this process's earlier starts, which it includes."""
        stored = list(_entries(file.lines()))
        events, own = [each for each in stored if isinstance(each, Event)], list(self._unstored)
        if events and own:
            # A standby has been starting since before the end of the job that it follows.
            own = [replace(each, time_ms=max(each.time_ms, events[-1].time_ms)) for each in own]
            if events[-1].status not in ENDED:
                own.insert(0, Event(time_ms=own[0].time_ms, status=JobStatus.FAILED, reason=_KILLED, killed=True))
            self.events = deque(events + own, _KEPT_EVENTS)
            under_way = [each for each in self.savepoints if each.duration is None]
            saved = [each for each in stored if isinstance(each, SavepointEvent)]
            self.savepoints = deque(saved + under_way, _KEPT_SAVEPOINTS)
        for event in own:
            file.append(_line(event))

    def _add_savepoint(self, entry: SavepointEvent) -> None:
        self.savepoints.append(entry)
        if self._file is not None:
            self._file.append(_line(entry))
        elif self._last_file is not None:  # A job that has ended can still be saved.
            self._last_file.append_after_close(_line(entry))

    def _event(self, status: JobStatus, failure: BaseException | None, worker: int | None = None) -> Event:
        event = Event(time_ms=self._environment.clock.now_ms(), status=status, worker=worker)
        if failure is not None:
            return replace(event, reason=_in_own_words(failure), message=shorten(message_of(failure)))
        if status in ENDED and self._timeouts:
            return replace(event, reason=". ".join(self._timeouts), timed_out=True)
        return event


def _in_own_words(failure: BaseException) -> str:
    if isinstance(failure, StepError):
        return f"step {failure.step!r} failed with {type(failure.__cause__ or failure).__name__}"
    return f"it met an error of type {type(failure).__name__}"


def _line(entry: Entry) -> bytes:
    def safe(text: str) -> str:
        return shorten(mask_text(text)).encode(errors="backslashreplace").decode()

    texts = {name: safe(text) for name in ("reason", "path") if (text := getattr(entry, name, None))}
    return msgspec.json.encode(replace(entry, message=None, **texts))


def _entries(lines: list[bytes]) -> Iterator[Entry]:
    for line in lines:
        with suppress(ValueError, RecursionError, msgspec.DecodeError):  # It is torn, or of a later release.
            yield _decoder.decode(line)
