"""The coroutine that runs one chain of operators."""

from collections.abc import Callable, Iterator, Mapping

from flowlet.core.batch import Batch
from flowlet.core.clock import Alarm, Clock, ProcessingClock
from flowlet.core.frame import Frame
from flowlet.core.pace import QUANTUM_SECONDS, FramePace, Pace
from flowlet.operators.base import Operator, OperatorSnapshot

from .barriers import BarrierState
from .channel import Channel, Signal
from .inputs import Inputs
from .outgoing import Outgoing
from .scheduler import Scheduler, Waker


class Task:
    """Owns one subtask of a chain: its operators, its inputs, and the pace at which it works.

    Its one rule: whenever it is suspended, its state and its channels are consistent. So a snapshot can be taken
    between any two turns. It takes no input while it lacks credit, or while a watermark has something left to fire.
    """

    head: Operator

    def __init__(
        self, scheduler: Scheduler, clock: Clock, batch_size: int, on_rest: Callable[[], None], inputs: Inputs
    ) -> None:
        self.operators: list[Operator] = []
        self.inputs = inputs
        self.outputs: list[Channel | Outgoing] = []
        self.senders: set[Task] = set()
        # It has passed on the end of its input. It lives on, for the job's last checkpoints.
        self.ended = False
        # Whether a snapshot would differ from the last, apart from watermarks and keyed state.
        self._moved = False
        # State is far over its budget, and it waits until some has left memory.
        self._throttled = False
        self._after_turn: Callable[[], None] = lambda: None
        # How much of this turn the chained steps have taken.
        self.chained_seconds = 0.0
        # How many wait for its progress, and hear of every turn.
        self.watchers = 0
        self._scheduler = scheduler
        self._waker = Waker(scheduler)
        self.wake = self._waker.wake
        self._clock = clock
        self.processing_clock = ProcessingClock(clock)
        self._on_rest = on_rest
        self._record_pace = Pace(batch_size)
        self._frame_pace = FramePace(batch_size * Frame.ROWS_PER_CREDIT)
        self._firing_pace = Pace(batch_size)
        self._work_pace = Pace(batch_size)
        self._worked_last = False
        self._announced_idle = False
        self._alarm: Alarm | None = None
        self._alarm_ms: int | None = None
        self._listening, self.resting = True, False
        self._stalled_ms = 0
        self._stalled_since_ms: int | None = None

    def add(self, operator: Operator) -> None:
        self.operators.append(operator)
        self.head = self.operators[0]
        self.state = self.head.context.state

    @property
    def firing(self) -> bool:
        return self.inputs.watermark > self.head.watermark

    @property
    def settled(self) -> bool:
        """Nothing is in flight here, and nothing will happen until there is new input or an alarm."""
        unfinished = self.inputs.ended and not self.ended
        return self.inputs.empty and not (self.firing or self.head.busy or self.head.has_work or unfinished)

    @property
    def changed(self) -> bool:
        """Whether anything but an idle watermark has moved since the last snapshot."""
        return self._moved or self.state.dirty

    @property
    def at_cut(self) -> bool:
        return self.inputs.barriers.state is BarrierState.AT_CUT

    @property
    def blocked(self) -> bool:
        return self.at_cut or self._throttled or self.state.unreadable

    @property
    def stalled_ms(self) -> int:
        since = self._stalled_since_ms
        return self._stalled_ms + (0 if since is None else self._clock.now_ms() - since)

    def credit(self) -> int:
        credit = 1 << 30
        for channel in self.outputs:
            if channel.credit < credit:
                credit = channel.credit
        return credit

    def waiting(self) -> Iterator[Batch]:
        return (e for channel in self.inputs.channels for e in channel.elements if isinstance(e, Batch))

    def note_change(self) -> None:
        self._moved = True

    # Time

    def set_listening(self, listening: bool) -> None:
        """A source that nobody asks for records says nothing by its silence."""
        self._listening = listening
        self._note_stall(self.credit())

    def hold_clock(self, at_ms: int | None) -> None:
        """Processing time stands there, until this is called with None."""
        self.processing_clock.hold(at_ms)
        self.wake()

    def come_to_rest(self, wanted: bool) -> None:
        """Timers that keep falling due would keep the exchanges from ever being empty."""
        if wanted != self.resting:
            self.resting = wanted
            self.inputs.hurry("rest", wanted)
            self.wake()

    def skip_ticks(self, until_ms: int) -> None:
        self.head.skip_ticks(until_ms)
        self._set_alarm(self.head.alarm_ms)

    # Checkpoints

    def snapshot(self) -> dict[Operator, OperatorSnapshot]:
        """It shares objects with the task, which must not run until they and its state have been encoded."""
        self._moved = False
        self._flush()
        for end in self.outputs:
            if isinstance(end, Outgoing):
                end.cut()
        return {each: each.snapshot(self.inputs.watermark if each is self.head else None) for each in self.operators}

    def restore(self, snapshots: Mapping[Operator, OperatorSnapshot]) -> None:
        """Is called at every start, once state and all channels are restored. A new step has no snapshot."""
        own = [(operator, snapshots.get(operator, OperatorSnapshot())) for operator in self.operators]
        self.inputs.watermark = own[0][1].input_watermark
        for operator, snapshot in reversed(own):  # One that is restored may pass a watermark down its chain.
            operator.restore(snapshot)
        # Watermarks that nothing followed are not stored in the channels, so each step sends its own again.
        for operator in self.operators:
            operator.outputs.announce()

    def pass_barrier(self) -> None:
        self.inputs.barriers.reset()
        self._signal(Signal.BARRIER)
        self.wake()

    def withdraw_barrier(self) -> None:
        self.inputs.barriers.reset()
        for channel in self.inputs.channels:
            channel.withdraw_barrier()
        self.wake()

    def on_durable(self) -> None:
        if self.state.unreadable or self.state.scope.garbage:
            self.state.on_durable()
            self.wake()

    def throttle(self, throttled: bool) -> None:
        self._throttled = throttled and bool(self.state.tables)
        if not throttled:
            self.wake()

    def call_after_turns(self, callback: Callable[[], None]) -> None:
        self._after_turn = callback

    # The loop

    async def run(self) -> None:
        more, scope = True, self.state.scope
        try:
            while True:
                await self._waker.turn(ready=more)
                more = self._take_turn()
                self._after_turn()
                if scope.garbage:
                    scope.sweep()
                    more = True
                if not more:
                    self._set_alarm(self.head.alarm_ms)
                if not more or self.watchers:
                    self._on_rest()
        finally:
            self._set_alarm(None)
            self.head.context.counters.set_stalled(False, self._clock.stopwatch())

    def _take_turn(self) -> bool:
        """Works for one quantum, and says whether there may be more to do."""
        stopwatch, counters = self._clock.stopwatch, self.head.context.counters
        started, self.chained_seconds = stopwatch(), 0.0
        if counters.stalled:
            counters.set_stalled(False, started)
        # Steps are sized for a whole quantum, so none starts late in one, unless it only passes a watermark on.
        while (more := self._step()) and (stopwatch() - started < QUANTUM_SECONDS / 2 or self._only_tidying()):
            pass
        now = stopwatch()
        if now - started >= QUANTUM_SECONDS:
            self._scheduler.full_turn = self._clock, now
        counters.hold(now - started - self.chained_seconds)
        if self.credit() <= 0 and not self.ended:
            counters.set_stalled(True, now)
        return more

    def _only_tidying(self) -> bool:
        """Whether what is left is too little to be worth another round of the event loop."""
        if self.head.has_work or self.head.alarm_ms is not None or self.inputs.ended:
            return False
        if self.firing:
            return not self.state.tables
        return not any(isinstance(c.elements[0], Batch) for c in self.inputs.channels if c.elements)

    def _step(self) -> bool:
        head = self.head
        if self.blocked:
            return False
        credit = self.credit()
        if credit <= 0 or self._stalled_since_ms is not None:
            self._note_stall(credit)
        firing, may_work = self.firing, head.has_work or head.alarm_ms is not None
        if credit > 0:
            if firing:
                return self._fire(credit)
            # Input and the operator's own work alternate, so that neither starves the other.
            if may_work and not self._worked_last and self._work(credit):
                return True
            self._worked_last = False
        if head.accepting and not firing:
            if self.inputs.barriers.reach_cut():
                return False
            channel = self.inputs.next_ready(barriers_only=credit <= 0)
            if channel is not None:
                self._take(channel, credit)
                return True
        return credit > 0 and ((may_work and self._work(credit)) or self._finish(credit))

    def _take(self, channel: Channel, credit: int) -> None:
        batch, head = channel.elements[0], self.head
        if not isinstance(batch, Batch):
            self.inputs.take_control(channel)
            self.announce_idleness()
            return
        self._moved = True
        as_frame = head.context.takes_frames and isinstance(batch, Frame)
        if head.gathers and not as_frame:
            batch = self.inputs.gather(channel, head.gathers, leaves_frames=head.context.takes_frames)
            head.context.counters.records_in += len(batch)
            head.process(batch, 0)
            return
        self.announce_idleness(active=True)
        pace = self._frame_pace if as_frame else self._record_pace
        piece = self._piece(batch, channel, credit * Frame.ROWS_PER_CREDIT if as_frame else credit, pace.size)
        started = self._clock.stopwatch()
        taken = head.process(piece if as_frame else piece.rows(), channel.id.side)
        if taken is None:
            taken = len(piece)
        pace.record(taken, self._clock.stopwatch() - started)
        head.context.counters.records_in += taken
        channel.consume(batch, taken)
        if batch.watermarks is not None:
            self.inputs.raise_watermark(channel, batch.watermarks[min(taken, len(batch) - 1)])

    def _piece(self, batch: Batch, channel: Channel, credit: int, fitting: int) -> Batch:
        """As much of the batch as fits in a quantum, with the watermarks that this task would see record by record."""
        if (size := len(batch)) > credit or size > 1.5 * fitting:
            batch = batch.part(0, min(credit, fitting))
        if batch.watermarks is None:
            return batch
        return batch.clamped(self.inputs.watermark, self.inputs.least(besides=channel))

    def _fire(self, credit: int) -> bool:
        limit, started = min(credit, self._firing_pace.size), self._clock.stopwatch()
        if not self.head.advance(self.inputs.watermark, limit):
            self._firing_pace.record(limit, self._clock.stopwatch() - started)
        return True

    def _work(self, credit: int) -> bool:
        if not self._has_work():
            return False
        limit, started = min(credit, self._work_pace.size), self._clock.stopwatch()
        self.head.before_work()
        self.head.work(limit)
        if self._has_work():
            self._work_pace.record(limit, self._clock.stopwatch() - started)
        self._worked_last = True
        self.announce_idleness()
        return True

    def _has_work(self) -> bool:
        head = self.head
        due = head.alarm_ms is not None and not self.resting and head.alarm_ms <= self.processing_clock.now_ms()
        return head.has_work or due

    def _finish(self, credit: int) -> bool:
        if self.ended or self.head.busy or not self.inputs.ended:
            return False
        limit, started = min(credit, self._firing_pace.size), self._clock.stopwatch()
        if not self.head.finish(limit):
            self._firing_pace.record(limit, self._clock.stopwatch() - started)
        elif not self.head.busy:
            self.head.cancel_alarm()
            self.ended = True
            self._signal(Signal.END)
        return True

    def announce_idleness(self, active: bool = False) -> None:
        head = self.head
        idle = not active and not head.busy and (head.idle or self.inputs.idle) and not head.owes_output()
        if idle != self._announced_idle:
            self._announced_idle = idle
            self._flush()
            self._signal(Signal.IDLE if idle else Signal.ACTIVE)

    def _flush(self) -> None:
        for operator in self.operators:
            operator.flush()

    def _signal(self, signal: Signal) -> None:
        for channel in self.outputs:
            channel.put_signal(signal)

    def _note_stall(self, credit: int) -> None:
        stalled = credit <= 0 or not self._listening
        if stalled != (self._stalled_since_ms is not None):
            self._stalled_ms = self.stalled_ms
            self._stalled_since_ms = self._clock.now_ms() if stalled else None

    def _set_alarm(self, at_ms: int | None) -> None:
        # An alarm that is due but could not be served needs no timer: credit or a resume will wake the task.
        held = self.resting or self.processing_clock.held_at_ms is not None
        if at_ms is not None and (held or self.blocked or self.credit() <= 0):
            at_ms = None
        if at_ms != self._alarm_ms:
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm_ms = at_ms
            self._alarm = None if at_ms is None else self._clock.call_at(at_ms, self._ring)

    def _ring(self) -> None:
        self._alarm = self._alarm_ms = None
        self.wake()
