"""What a task asks of the operators in its chain."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from flowlet.core.batch import Batch
from flowlet.core.clock import Clock
from flowlet.core.counters import Counters
from flowlet.core.log import Log
from flowlet.core.sizer import Sizer
from flowlet.core.source import Source
from flowlet.core.times import START_OF_TIME
from flowlet.state.keyed import KeyedState
from flowlet.state.timers import NEVER

from .guard import Guard
from .outputs import Outputs
from .stats import Lateness, OperatorStats


class Host(Protocol):
    """The task that runs an operator."""

    @property
    def stalled_ms(self) -> int:
        """How long it has not been looking for input, in all: without credit, or with its source paused."""

    @property
    def resting(self) -> bool:
        """Whether alarms are held back, because something waits until nothing is in flight."""

    def waiting(self) -> Iterable[Batch]:
        """The batches queued at its inputs."""

    def wake(self) -> None:
        """Makes it look at the operator's flags again, after they changed outside its turn."""

    def note_change(self) -> None:
        """Says that the next checkpoint would differ, though no record came in and no table changed."""


class Sources(Protocol):
    """The sources that feed an operator, however far away."""

    @property
    def unreachable(self) -> bool:
        """Whether one cannot reach its server."""

    def silence_ms(self) -> int | None:
        """How long all have been asked in vain since the start. 0 while something is on its way, None once one gave."""

    def remembered_until(self, request: Any, inbox: Source[Any] | None = None) -> int | None:
        """Until when this inbox, or any, remembers the id. That may have passed."""


@dataclass
class Context:
    """What one subtask of a step is given."""

    step: str
    subtask: int
    outputs: Outputs
    guard: Guard
    state: KeyedState
    counters: Counters
    clock: Clock
    log: Log
    host: Host
    sources: Sources
    batch_size: int
    # For records that wait inside the operator.
    new_sizer: Callable[[], Sizer]
    # Whether a later step acts on watermarks, so that the column of them is worth making.
    watermarks_wanted: bool
    # What `Node.share` made for all the subtasks of the step.
    shared: Any
    # Whether to look for mistakes that cost too much to look for outside a test.
    strict: bool
    # Whether a batch may be a Frame.
    takes_frames: bool = False
    # Whether it runs for `collect`, where an output that nothing consumes is no mistake.
    preview: bool = False
    lateness: Lateness = field(default_factory=Lateness)


class OperatorSnapshot(NamedTuple):
    """All that a checkpoint keeps of one subtask of a step, apart from its keyed state."""

    # The watermark that has reached it, that it has dealt with, and that it has passed on.
    input_watermark: int = START_OF_TIME
    watermark: int = START_OF_TIME
    output_watermark: int = START_OF_TIME
    memo: Any = None
    unfinished: Sequence[Batch] = ()


class Ticking(NamedTuple):
    every_ms: int
    # When the alarm next has something else to do.
    until_ms: int = NEVER


class Operator:
    """Owns what one subtask of a step knows: its tables, its watermark and its unfinished work.

    It is synchronous: between two calls its state is consistent, and a checkpoint may store it.

    A chained operator only gets `process` and `advance`, and must complete both. Everything else is for the
    head of a chain. A `limit` is how many things (windows, timers) should be done in this call.
    """

    # Whether it takes another batch now.
    accepting = True
    # Whether it holds records that it has taken but not dealt with. The end of input waits for them.
    busy = False
    # Whether `work` has something to do.
    has_work = False
    # The processing time at which `work` should be called.
    alarm_ms: int | None = None
    _had_alarm = False
    # Whether it has gone quiet, and later steps should not wait for its watermark.
    idle = False
    # How many records it wants at once, joined from several batches, whatever they cost. 0 is by time.
    gathers = 0

    def __init__(self, context: Context) -> None:
        self.context = context
        self.outputs = context.outputs
        self.guard = context.guard
        # All that is due at or before this watermark has been emitted.
        self.watermark = START_OF_TIME

    def process(self, batch: Batch, port: int) -> int | None:
        """Takes the batch from input `port`, or returns how many of its first records it took.

        It stops early at a record whose watermark makes something due. The task then calls `advance` up to
        that watermark, and offers the rest again.
        """
        raise NotImplementedError

    def advance(self, watermark: int, limit: int) -> bool:
        """Emits what is due at `watermark`. It is called again, with nothing in between, until it says True."""
        self.watermark = watermark
        self.outputs.advance(watermark)
        return True

    def next_due(self) -> int:
        """No watermark before this one makes it emit, or lets its state expire."""
        return NEVER

    def owes_output(self) -> bool:
        """Whether it waits for a later watermark. Until then it is not idle, or its output could be late."""
        return self.next_due() < NEVER

    def follows_clock(self) -> bool:
        """Whether it matters to it if a record comes before or after some processing time."""
        return self.alarm_ms is not None or self._had_alarm

    def before_work(self) -> None:
        """An alarm that has rung leaves no trace, and yet it has parted the records before it from those after."""
        self._had_alarm |= self.alarm_ms is not None

    def ticking(self) -> Ticking | None:
        """Says so if its alarm does no more than move its watermark with the clock."""
        return None

    def work(self, limit: int) -> None:
        """Does what `has_work` or `alarm_ms` announced, and updates them."""

    def finish(self, limit: int) -> bool:
        """Emits what is left at the end of input, until it says True. A restart may repeat it."""
        return True

    async def run(self) -> None:
        """Does the waiting, as a child task for the life of the job. It never emits or touches keyed state."""

    def flush(self) -> None:
        """Emits what it holds back only to save work. A chained operator gets this too."""

    def on_barrier(self) -> None:
        """What it takes from now on belongs to a later checkpoint."""

    def memo(self) -> Any:
        """A small value to store with the subtask, or None. A change of parallelism loses it."""

    def unfinished(self) -> list[Batch]:
        """Unfinished work, stored as records in flight. The same Batch object is not encoded twice."""
        return []

    def passing(self) -> Callable[[], bool]:
        """A test of whether it has emitted what comes of all that it has taken so far."""
        return lambda: not self.busy

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        """Is called at every start, once state and watermarks are in place and before anything else."""

    def stats(self) -> OperatorStats:
        """All that anyone outside its task may learn of it. It is called between turns."""
        return OperatorStats(self.outputs.watermark, self.idle, self.context.state.ledger.size(), self.context.lateness)

    # The same for all operators

    def skip_ticks(self, until_ms: int) -> None:
        """Leaves out all ticks up to then but the last."""
        if self.alarm_ms is not None and self.alarm_ms < until_ms and (ticking := self.ticking()):
            self.alarm_ms = until_ms - (until_ms - self.alarm_ms) % ticking.every_ms

    def cancel_alarm(self) -> None:
        self.alarm_ms = None

    def snapshot(self, input_watermark: int | None) -> OperatorSnapshot:
        """Only the head of a chain has an input watermark that can be ahead of its own."""
        self.on_barrier()
        reached = self.watermark if input_watermark is None else input_watermark
        return OperatorSnapshot(reached, self.watermark, self.outputs.watermark, self.memo(), self.unfinished())

    def restore(self, snapshot: OperatorSnapshot) -> None:
        self.watermark, self.outputs.watermark = snapshot.watermark, snapshot.output_watermark
        self.recover(snapshot.memo, list(snapshot.unfinished))
