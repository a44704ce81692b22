"""What a job's checkpoints have been like."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, get_args

from flowlet.core.clock import Clock
from flowlet.core.rejects import shorten

# Waiting for the store, waiting for barriers, encoding state and records, the store's transaction, and its upload.
Phase = Literal["queue", "align", "encode", "write", "upload"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_KEPT = 200


@dataclass(frozen=True)
class CheckpointInfo:
    """`duration` is in seconds. Bytes are those that this checkpoint wrote; records are all that it holds."""

    id: int
    duration: float
    state_bytes: int
    in_flight_records: int
    in_flight_bytes: int


@dataclass(frozen=True, slots=True)
class CheckpointRecord:
    """One attempt: complete if it has `info`, failed if it has `failure`, and otherwise under way."""

    id: int
    """A failed attempt's number is used again by the next, unless it failed in its upload."""
    started_ms: int
    duration: float
    phases: dict[Phase, float]
    """Seconds in each of queue, align, encode, write and upload. They add up to the duration."""
    phase: Phase
    """The last that it reached."""
    barriers: bool
    """Whether it was cut behind barriers, and not at once."""
    info: CheckpointInfo | None
    failure: str | None
    waits_for: str | None
    """The first step that no barrier had reached, if it ended or is still in the phase "align"."""
    worker: int | None = None
    """The one that took it, if the job has several."""


class Attempt:
    """Times the phases of the checkpoint that is being taken."""

    def __init__(self, number: int, clock: Clock) -> None:
        self.barriers = False
        self.waits_for: str | None = None
        self._number = number
        self._stopwatch = clock.stopwatch
        self._started_ms = clock.now_ms()
        self._phase: Phase = "queue"
        self._phases = dict.fromkeys(PHASES, 0.0)
        self._since = clock.stopwatch()

    @property
    def duration(self) -> float:
        """Up to the last `enter`."""
        return sum(self._phases.values())

    def enter(self, phase: Phase | None = None) -> None:
        """Without a phase, it only brings the times up to date."""
        now = self._stopwatch()
        self._phases[self._phase] += now - self._since
        self._phase, self._since = phase or self._phase, now

    def record(self, info: CheckpointInfo | None = None, failure: str | None = None) -> CheckpointRecord:
        waits_for = self.waits_for if self._phase == "align" else None
        times = self._started_ms, self.duration, self._phases.copy(), self._phase
        return CheckpointRecord(self._number, *times, self.barriers, info, failure and shorten(failure), waits_for)


@dataclass
class CheckpointHistory:
    completed: int = 0
    failed: int = 0
    last: CheckpointInfo | None = None
    # Why the latest attempt failed, if it did.
    problem: str | None = None
    # The checkpoint that the job resumed from, and the records in flight that it brought back.
    resumed_from: int | None = None
    restored_records: int = 0
    attempt: Attempt | None = None
    # Attempts that have ended, oldest first, and the last of them that completed.
    recent: deque[CheckpointRecord] = field(default_factory=lambda: deque(maxlen=_KEPT))
    last_record: CheckpointRecord | None = None

    def note_resumed(self, checkpoint: int, records: int) -> None:
        if self.resumed_from is None:
            self.resumed_from, self.restored_records = checkpoint, records

    def note_problem(self, problem: str | None) -> bool:
        """Says whether it is news."""
        before, self.problem = self.problem, problem
        return problem != before

    def note_completed(self, attempt: Attempt, info: CheckpointInfo) -> None:
        self.completed += 1
        self.attempt, self.last, self.last_record = None, info, attempt.record(info)
        self.recent.append(self.last_record)

    def note_failed(self, attempt: Attempt, reason: str) -> None:
        attempt.enter()
        self.failed += 1
        self.attempt = None
        self.recent.append(attempt.record(failure=reason))
