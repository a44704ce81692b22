"""The step behind a Replies sink, and the questions that wait for it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from flowlet.core.batch import Batch
from flowlet.core.errors import CheckpointError
from flowlet.core.selectors import Selector
from flowlet.core.source import Source
from flowlet.state import codec

from .base import Context, Operator, Sources
from .remembered import Remembered


class Checkpointer(Protocol):
    """A run's coordinator."""

    halted: bool

    def request(self, *, unaligned: bool = False) -> asyncio.Future[Any]: ...


class Question:
    """One caller's wait for an answer. `arrival` is done once there is one, or the job has ended without."""

    def __init__(self, questions: "Questions", request: Any, inbox: Source[Any]) -> None:
        self.request = request
        self.inbox = inbox
        self._questions = questions
        self.ask_again()

    def ask_again(self) -> None:
        self.answer: bytes | None = None
        # Whether its inbox had the id when the answer came. Otherwise that may be to another source's record.
        self.known = False
        self.arrival: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._checkpointer: Checkpointer | None = None
        self._checkpoint: asyncio.Future[Any] | None = None
        self._questions.recall(self)

    def settle(self, answer: bytes | None, checkpointer: Checkpointer | None = None, known: bool = True) -> None:
        """It asks for the checkpoint at once, so that even the last one of a run serves."""
        if not self.arrival.done():
            self.answer, self._checkpointer, self.known = answer, checkpointer, known
            self.arrival.set_result(None)
            self._request_checkpoint()

    async def confirm(self, timeout: float) -> bool | None:
        """Whether the answer has become durable in time, or None if its run has ended first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._checkpoint is not None and self._checkpointer is not None:
                    with suppress(CheckpointError):
                        await self._checkpoint
                        break
                    if self._checkpointer.halted:
                        return None
                    self._request_checkpoint()
                return True
        return False

    def _request_checkpoint(self) -> None:
        if self._checkpointer is not None:
            self._checkpoint = self._checkpointer.request(unaligned=True)
            # Or asyncio would log the failure of one whose caller has gone.
            self._checkpoint.add_done_callback(lambda done: done.cancelled() or done.exception())


class Questions:
    """Owns those that wait for one sink, from its job's start to its end and across its restarts."""

    def __init__(self) -> None:
        self.waiting: dict[Any, list[Question]] = {}
        self._operator: KeepAnswers | None = None
        self._checkpointer: Checkpointer | None = None
        self._closed = False

    @contextmanager
    def asking(self, request: Any, inbox: Source[Any]) -> Iterator[Question]:
        self.waiting.setdefault(request, []).append(question := Question(self, request, inbox))
        try:
            yield question
        finally:
            self.waiting[request].remove(question)
            if not self.waiting[request]:
                del self.waiting[request]

    def attach(self, operator: "KeepAnswers", checkpointer: Checkpointer | None) -> None:
        """A run has come to work."""
        self._operator, self._checkpointer = operator, checkpointer
        self._recall_all()

    def close(self) -> None:
        self._closed, self._operator, self._checkpointer = True, None, None
        self._recall_all()

    def answer(self, request: Any, pickled: bytes, sources: Sources) -> None:
        for question in self.waiting.get(request, ()):
            question.settle(pickled, self._checkpointer, sources.remembered_until(request, question.inbox) is not None)

    def recall(self, question: Question) -> None:
        if self._closed:
            question.settle(None)
        elif self._operator is None or (self._checkpointer is not None and self._checkpointer.halted):
            return
        elif (pickled := self._operator.recall(question.request, question.inbox)) is not None:
            question.settle(pickled, self._checkpointer)

    def _recall_all(self) -> None:
        for questions in self.waiting.values():
            for question in questions:
                self.recall(question)


class KeepAnswers(Operator):
    """Keeps the first answer to each question for exactly as long as an inbox before it remembers that question.

    The two entries hold the same time, which tells an answer from that to an earlier use of its id.
    """

    def __init__(self, context: Context, selector: Selector, questions: Questions) -> None:
        super().__init__(context)
        self._selector = selector
        self._questions = questions
        self._answers = Remembered(context.state, "answers")

    def report_to(self, checkpointer: Checkpointer | None) -> None:
        self._questions.attach(self, checkpointer)

    def recall(self, request: Any, inbox: Source[Any]) -> bytes | None:
        until_ms = self.context.sources.remembered_until(request, inbox)
        if until_ms is None or until_ms <= self.context.clock.now_ms():
            return None
        return self._stored(request, until_ms)

    def process(self, batch: Batch, port: int) -> None:
        batch, ids = self.guard.select_keys(self._selector, batch)
        entries, waiting, sources = self._answers.entries, self._questions.waiting, self.context.sources
        new: defaultdict[int, list[Any]] = defaultdict(list)
        self._answers.forget(self.context.clock.now_ms(), 2 * len(ids))
        entries.load(ids)
        for request, record in zip(ids, batch.values):
            until_ms = sources.remembered_until(request)
            if until_ms is None and request not in waiting:
                continue
            if (pickled := self._stored(request, until_ms)) is None:
                try:
                    pickled = codec.dumps(record)  # A copy, since a step may go on changing what it has emitted.
                except Exception as error:
                    self.guard.reject(record, error)
                    continue
                if until_ms is not None:
                    entries.put(request, (until_ms, pickled))
                    new[until_ms].append(request)
            self._questions.answer(request, pickled, sources)
        for until_ms, requests in new.items():
            self._answers.expire(requests, until_ms)
        self.context.counters.records_out += len(ids)
        self.alarm_ms = self._answers.alarm_ms()

    def work(self, limit: int) -> None:
        self._answers.forget(self.context.clock.now_ms())
        self.alarm_ms = self._answers.alarm_ms()

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._answers.recover()
        self.alarm_ms = self._answers.alarm_ms()

    def follows_clock(self) -> bool:
        return False

    def _stored(self, request: Any, until_ms: int | None) -> bytes | None:
        entry: tuple[int, bytes] | None = self._answers.entries.peek(request)
        return entry[1] if entry is not None and entry[0] == until_ms else None
