"""A task together with all that feeds it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from flowlet.core.source import Source, leaves_of
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.operators.assign_time import Stamp
from flowlet.operators.repeats import Repeats

from .reader import Reader
from .task import Task


class Upstream:
    """It looks at the wiring when first asked, since operators are built before that is done."""

    def __init__(self, task: Task, readers: Mapping[str, Reader]) -> None:
        self._task = task
        self._all_readers = readers

    @cached_property
    def tasks(self) -> set[Task]:
        found, edge = set(), {self._task}
        while edge:
            found |= edge
            edge = {sender for task in edge for sender in task.senders} - found
        return found

    @cached_property
    def readers(self) -> list[Reader]:
        return [reader for reader in self._all_readers.values() if reader.task in self.tasks]

    @property
    def settled(self) -> bool:
        return all(task.settled for task in self.tasks)

    def latest_watermark(self, default: int) -> int:
        """Watermarks go only where they are wanted, so the task itself may have none."""
        known = [each.outputs.watermark for task in self.tasks for each in task.operators]
        return max((each for each in known if START_OF_TIME < each < END_OF_TIME), default=default)

    @property
    def unreachable(self) -> bool:
        return any(reader.source.problem is not None for reader in self.readers)

    def remembered_until(self, request: Any, inbox: Source[Any] | None = None) -> int | None:
        latest = None
        for repeats, sources in self._repeats:
            if (inbox is None or inbox in sources) and (until_ms := repeats.until_ms(request)) is not None:
                latest = until_ms if latest is None else max(latest, until_ms)
        return latest

    @cached_property
    def _repeats(self) -> list[tuple[Repeats, list[Source[Any]]]]:
        heads = [(reader.task.head, leaves_of(reader.source)) for reader in self.readers]
        return [(head.repeats, sources) for head, sources in heads if isinstance(head, Stamp)]

    def silence_ms(self) -> int | None:
        if any(reader.heard for reader in self.readers):
            return None
        if any(not task.settled or task.head.owes_output() for task in self.tasks - {self._task}):
            return 0
        return min(0 if any(each.progress.backlog.values()) else each.listened_ms for each in self.readers)
