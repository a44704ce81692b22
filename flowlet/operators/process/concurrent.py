"""`process` with a function that awaits. A checkpoint stores the requests that have not taken effect, and never waits.

A watermark is taken at once, so input goes on flowing behind a slow call. The timers that it makes due join their
keys' lanes before any later record does, and the watermark passes on when the requests before it have ended.
"""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from itertools import repeat
from typing import Any, NamedTuple

from flowlet.core.batch import Batch
from flowlet.core.errors import StateError
from flowlet.core.options import is_async
from flowlet.core.process import Timer
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.operators.asynchronous.caller import Caller
from flowlet.operators.asynchronous.load import Load
from flowlet.operators.asynchronous.workers import Workers
from flowlet.operators.base import Context
from flowlet.operators.guard import Misuse
from flowlet.operators.key_by import keys_of
from flowlet.operators.stats import OperatorStats
from flowlet.state import codec
from flowlet.state.kinds import BroadcastTable
from flowlet.state.timers import TimerQueue

from .base import ProcessOperator, Row
from .call import Call
from .draft import Drafts
from .function import Function
from .handles import BroadcastState
from .requests import BROADCAST, EVENT_TIMER, PROCESSING_TIMER, Request, Requests

# Room for records to wait behind their key.
_REQUESTS_PER_WORKER = 8


class _Outcome(NamedTuple):
    request: Request
    drafts: Drafts
    rows: list[Row]
    error: Exception | None


class _NoMoreRows(list[Row]):
    def append(self, row: Row) -> None:
        raise Misuse("ctx.emit was called after its call had returned: await what the call starts")


class AsyncProcess(ProcessOperator):
    def __init__(self, context: Context, function: Function, concurrency: int) -> None:
        self._requests = Requests()
        super().__init__(context, function, self._requests.running)
        self._workers = Workers(self._serve, concurrency, context.clock, f"flowlet {context.step} worker")
        self._caller = Caller(self._invoke, takes_plain=True)
        self._room = max(context.batch_size, _REQUESTS_PER_WORKER * concurrency)
        # Of the records among the requests, and of what the outcomes have emitted.
        self._inputs, self._results = Load(context, concurrency), Load(context, concurrency)
        self._checkpointing = context.state.scope.store is not None
        self._outcomes: deque[_Outcome] = deque()
        # They wait for all requests before them, and hold up all after, so no call sees the broadcast state change.
        self._broadcasts: deque[Request] = deque()
        # The last watermark before the end of input, and whether all up to there has been done.
        self._horizon_ms = START_OF_TIME
        self._ending = False
        # What the last checkpoint was given, while nothing has changed.
        self._unfinished: list[Batch] | None = None

    # The task's side

    def process(self, batch: Batch, port: int) -> int | None:
        kind, taken = self._kind_of(port), None
        # A broadcast stream's time is not this step's.
        watermarks = batch.watermarks if batch.watermarks and kind != BROADCAST else repeat(self._horizon_ms)
        columns = zip(keys_of(batch), batch.timestamps or repeat(None), watermarks)
        # A burst of timers is left to `work`, which takes it a few at a time.
        queue, most_requests = self.timers.event, len(self._requests) + 2 * len(batch)
        for index, (key, timestamp, watermark) in enumerate(columns):
            if watermark > self._horizon_ms:
                self.watermark = self._horizon_ms = watermark
            if watermark >= queue.next_ms and not self._pull(queue, watermark, most_requests - len(self._requests)):
                taken = index
                break
            value = batch.values[index]
            # Now, because the function may change its record, even between a cut and its encoding.
            stored = codec.encode(value, self.context.step, "input") if self._checkpointing else None
            self._admit(Request(kind, key, value, stored, timestamp, watermark))
        self._review()
        return taken

    def advance(self, watermark: int, limit: int) -> bool:
        self.watermark = watermark
        if watermark < END_OF_TIME:
            self._horizon_ms = watermark
        self._review()
        return True

    def work(self, limit: int) -> None:
        rows: list[Row] = []
        outcomes = [self._outcomes.popleft() for _ in range(min(limit, len(self._outcomes)))]
        for outcome in outcomes:
            self._commit(outcome, rows)
        self._inputs.remove(sum(outcome.request.kind < BROADCAST for outcome in outcomes))
        self._results.remove(len(outcomes))
        self._emit(rows, with_watermarks=False)
        now_ms = self.context.clock.now_ms()
        self.sweeper.sweep(now_ms, self._passed_ms(), limit)
        if self._pull(self.timers.event, self._event_timers_until_ms(), limit):
            if not self._requests:
                self._take_exclusive(limit)
            # Each call that ends brings it here, with or without an alarm.
            if self._takes_processing_timers() and (self._ending or not self.context.host.resting):
                self._pull(self.timers.processing, END_OF_TIME if self._ending else now_ms, limit)
        self._review()
        self.context.host.note_change()

    def stats(self) -> OperatorStats:
        return super().stats()._replace(concurrency=self._workers.most, per_key=1)

    def memo(self) -> Any:
        return self._ending or (self._horizon_ms if self.watermark == END_OF_TIME else None)

    def unfinished(self) -> list[Batch]:
        if self._unfinished is None:
            requests = [*self._requests, *self._broadcasts]
            rows = [(each.kind, each.key, each.stored, each.timestamp_ms, each.position_ms) for each in requests]
            size = self.context.batch_size
            self._unfinished = [Batch(rows[start : start + size]) for start in range(0, len(rows), size)]
        return self._unfinished

    def passing(self) -> Callable[[], bool]:
        held, horizon_ms = [*self._requests, *self._broadcasts], self._horizon_ms

        def passed() -> bool:
            while held and held[-1] not in self._requests and held[-1] not in self._broadcasts:
                held.pop()
            return not held and self.outputs.watermark >= horizon_ms  # The timers up to there have fired.

        return passed

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._horizon_ms = self.watermark
        if self.watermark == END_OF_TIME:
            self._ending = memo is True
            self._horizon_ms = memo if type(memo) is int else self.outputs.watermark
        kinds = {EVENT_TIMER, PROCESSING_TIMER, *map(self._kind_of, range(len(self.function.on_input)))}
        for batch in unfinished:
            for kind, key, stored, timestamp_ms, position_ms in batch.values:
                if kind not in kinds:
                    raise StateError(
                        f"the checkpoint holds unfinished calls for a second input that step {self.context.step!r} "
                        "no longer has. Keep its `connect` as it was until the job has been stopped cleanly"
                    )
                subject = Timer(key, *stored) if kind >= EVENT_TIMER else codec.decode(stored, self.context.step)
                self._admit(Request(kind, key, subject, stored, timestamp_ms, position_ms))
        self._review()

    def _kind_of(self, port: int) -> int:
        return BROADCAST if port and self.function.broadcast else port

    def _admit(self, request: Request) -> None:
        (self._broadcasts.append if request.kind == BROADCAST else self._requests.add)(request)
        if request.kind < BROADCAST:
            self._inputs.add((request.subject, request.stored))

    def _pull(self, queue: TimerQueue, until_ms: int, limit: int) -> bool:
        """Makes requests of due timers as far as there is room, and says whether that was all of them."""
        for _ in range(min(limit, self._room - len(self._requests))):
            floor_ms = START_OF_TIME if queue is self.timers.event else self._frontier_ms()
            if (due := self.timers.take(queue, until_ms)) is None:
                return True
            self._requests.add(self._request_of(*due, floor_ms))
        return queue.look() > until_ms

    def _request_of(self, timer: Timer, set_at_ms: int | None, floor_ms: int) -> Request:
        kind = EVENT_TIMER if timer.time == "event" else PROCESSING_TIMER
        position_ms = max(floor_ms, timer.at_ms) if kind == EVENT_TIMER else floor_ms
        stored = (timer.at_ms, timer.time, timer.tag)
        return Request(kind, timer.key, timer, stored, self._timestamp_of(timer, set_at_ms, position_ms), position_ms)

    def _take_exclusive(self, limit: int) -> None:
        """Does what has waited for every earlier request to end."""
        if not self._broadcasts:
            self._ending = self.watermark == END_OF_TIME
        elif is_async(self.function.on_input[1]):
            self._requests.add(self._broadcasts.popleft())
        else:
            self._take_broadcast([self._broadcasts.popleft().subject for _ in range(min(limit, len(self._broadcasts)))])

    def _commit(self, outcome: _Outcome, rows: list[Row]) -> None:
        request, drafts, timers = outcome.request, outcome.drafts, self.timers
        if outcome.error is not None:
            self.guard.reject(request.subject, outcome.error)
            self._requests.remove(request)
            return
        self._requests.remove(request)
        drafts.commit_tables()
        rows += outcome.rows
        if drafts.timers:
            pulled_until_ms = min(self._horizon_ms, timers.event.look() - 1)
            for tag, setting in drafts.timers:
                self._change_timer(request.key, tag, setting)
            while due := timers.take(timers.event, pulled_until_ms):
                self._requests.add(self._request_of(*due, request.position_ms), overtaking=True)

    def _change_timer(self, key: Any, tag: Any, setting: tuple[int, bool, int | None] | None) -> None:
        """The timer may have left the table for the key's lane."""
        for waiting in self._requests.timers_of(key):
            if waiting.subject.tag == tag:
                if tag is not None:
                    self._requests.remove(waiting)
                elif setting is not None and setting[:2] == (waiting.subject.at_ms, waiting.kind == EVENT_TIMER):
                    return
        if setting is None:
            self.timers.cancel(key, tag)
        else:
            self.timers.set(key, tag, *setting)

    def _event_timers_until_ms(self) -> int:
        return END_OF_TIME if self._ending else self._horizon_ms

    def _takes_processing_timers(self) -> bool:
        """Not while something waits for the requests to end, which timers that set timers could put off for ever."""
        if self._broadcasts or (self.watermark == END_OF_TIME and not self._ending) or self._broadcasting():
            return False
        return len(self._requests) < self._room and self.timers.event.look() > self._event_timers_until_ms()

    def _broadcasting(self) -> bool:
        return len(self._requests) == 1 and next(iter(self._requests)).kind == BROADCAST

    def _frontier_ms(self) -> int:
        """Every timer up to here has become a request."""
        return max(self.outputs.watermark, min(self._horizon_ms, self.timers.event.next_ms - 1))

    def _passed_ms(self) -> int:
        """Every request before this watermark has taken effect."""
        if (
            self._ending
            and not self._requests
            and min(self.timers.event.look(), self.timers.processing.look()) > END_OF_TIME
        ):
            return END_OF_TIME
        return min(self._frontier_ms(), self._requests.least_position_ms)

    def _review(self) -> None:
        requests, self._unfinished = self._requests, None
        self._workers.allow(0 if self._results.full else self._workers.most)
        for request in requests.start():
            self._workers.submit(request)
        has_room = len(requests) < self._room
        timers_due = self.timers.event.look() <= self._event_timers_until_ms()
        exclusive = bool(self._broadcasts) or (self.watermark == END_OF_TIME and not self._ending)
        takes_processing_timers, passed_ms = self._takes_processing_timers(), self._passed_ms()
        self.outputs.advance(passed_ms)
        self.busy = bool(requests or self._broadcasts)
        full = not has_room or self._inputs.full or self._results.full
        self.accepting = not (full or timers_due or self._broadcasts or self._broadcasting())
        self.has_work = (
            bool(self._outcomes)
            or (timers_due and has_room)
            or (exclusive and not requests)
            or (self._ending and takes_processing_timers and self.timers.processing.look() <= END_OF_TIME)
            or self.sweeper.next_ms(in_event_time=True) <= passed_ms
        )
        self._set_alarm(for_timers=takes_processing_timers)

    # The workers' side. It reads the state, and changes only drafts.

    async def run(self) -> None:
        await self._workers.run()

    async def _serve(self, request: Request) -> None:
        drafts = Drafts(self.context.state.table, self._copy)
        call = Call(self, drafts.table, drafts)
        call.start(self.context.clock.now_ms())
        call.key, call.timestamp_ms, call.position_ms = request.key, request.timestamp_ms, request.position_ms
        call.ending = self._ending
        failure = None
        try:
            await self._caller.call((request, call), self.context.clock)
            call.walks.finish()
            if self.context.strict:
                call.check_output(0, request.subject)
        except Exception as error:
            failure = error
        self._outcomes.append(_Outcome(request, drafts, call.rows, failure))
        self._results.add(call.rows)
        if self._results.full:
            self._workers.allow(0)
        call.rows = _NoMoreRows()
        self.has_work = True
        self.context.host.wake()

    def _invoke(self, arguments: tuple[Request, Call]) -> Any:
        request, call = arguments
        if request.kind >= EVENT_TIMER:
            return self._on_timer(request.subject, call)
        if request.kind == BROADCAST:
            state = BroadcastState(call.open_table("broadcast", BroadcastTable))
            return self.function.on_input[1](self._own_copy(request.subject), state)
        return self.function.on_input[request.kind](request.subject, call)

    def _copy(self, value: Any) -> Any:
        """State that is checkpointed has to pickle, which is the quicker way."""
        step = self.context.step
        return codec.decode(codec.encode(value, step, "state"), step) if self._checkpointing else deepcopy(value)
