"""What a source sees of its job."""

from collections.abc import Callable, Mapping
from typing import Any

from flowlet.core.pace import Pace
from flowlet.core.times import START_OF_TIME
from flowlet.operators.assign_time import StampEventTime

from .task import Task


class SourceProgress:
    """The SourceContext. It owns the source's positions and backlog, and knows which have moved since a snapshot."""

    def __init__(
        self, task: Task, checkpointing: bool, request_checkpoint: Callable[[], None], on_caught_up: Callable[[], None]
    ) -> None:
        self.checkpointing = checkpointing
        self.request_checkpoint = request_checkpoint
        self.positions: dict[str, Any] = {}
        self.moved_splits: set[str] = set()
        self.backlog: dict[str, int] = {}
        self.caught_up = False
        self.pace = Pace(task.head.context.batch_size)
        self._task = task
        self._on_caught_up = on_caught_up
        self._stamp = task.head if isinstance(task.head, StampEventTime) else None
        self._added: set[str] = set()

    @property
    def limit(self) -> int:
        return max(1, min(self.pace.size, self._task.credit()))

    def add_split(self, split: str) -> None:
        self._added.add(split)
        if self._stamp is not None:
            self._stamp.splits.add(split, self._stamp.now())

    def set_position(self, split: str, position: Any) -> None:
        self.positions[split] = position
        self.moved_splits.add(split)

    def forget_split(self, split: str) -> None:
        self.positions.pop(split, None)
        self.moved_splits.add(split)

    def report_backlog(self, backlog: Mapping[str, int]) -> None:
        self.backlog.update(backlog)
        if self._stamp is not None:
            self._stamp.splits.report(backlog, self._stamp.now())
        if not self.caught_up and not any(self.backlog.values()):
            self.caught_up = True
            self._on_caught_up()

    def watermark_ms(self, split: str) -> int | None:
        known = None if self._stamp is None else self._stamp.splits.unfinished.get(split)
        return None if known is None or known.watermark == START_OF_TIME else known.watermark

    def drop_vanished_splits(self) -> None:
        """Once the source is open. A stored split that it no longer has would keep the watermark back for ever."""
        if self._stamp is not None and self._added:
            queued = {batch.origin.split for batch in self._task.waiting() if batch.origin}
            self._stamp.splits.keep_only(self._added | queued)
