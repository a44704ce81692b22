"""A sink whose records answer the questions of `Inbox.ask`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from flowlet.core.selectors import Field, Selector
from flowlet.core.sink import Sink
from flowlet.core.status import ENDED, JobStatus
from flowlet.core.typevars import T
from flowlet.operators.answers import KeepAnswers, Questions
from flowlet.operators.base import Context


class Replies(Sink[T]):
    """Answers `inbox.ask` with the first record that has the question's id. `id` is a field or a function.

    It keeps each answer for as long as the inbox remembers the question.
    """

    embedded = True

    def __init__(self, id: Callable[[T], Any] | Field) -> None:
        self._id = Selector(id, "Replies' id")
        self._questions = Questions()
        # Of its job, while it has one.
        self._loop: asyncio.AbstractEventLoop | None = None

    def describe(self) -> Mapping[str, object]:
        return {"id": self._id.definition}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        if status is JobStatus.STARTING:
            self._loop, self._questions = asyncio.get_running_loop(), Questions()
        elif status in ENDED:
            self._loop = None
            self._questions.close()

    async def write(self, records: list[T]) -> None:
        raise NotImplementedError("Replies keeps state in its job, so give it to `sink` itself, and not inside another")


def keep_answers(context: Context, replies: Replies[Any]) -> KeepAnswers:
    return KeepAnswers(context, replies._id, replies._questions)
