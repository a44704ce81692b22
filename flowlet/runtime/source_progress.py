"""The context that a source sees."""

from collections.abc import Callable, Mapping
from typing import Any

from flowlet.core.pace import Pace
from flowlet.core.share import Share
from flowlet.core.times import START_OF_TIME
from flowlet.operators.assign_time import StampEventTime, StampIngestionTime

from .channel import Signal
from .input_log import InputLog
from .task import Task


class SourceProgress:
    """The SourceContext. It owns the source's positions and backlog, and knows which have moved since a snapshot."""

    def __init__(
        self,
        task: Task,
        share: Share,
        columns: frozenset[str] | None,
        checkpointing: bool,
        request_checkpoint: Callable[[], None],
        on_caught_up: Callable[[], None],
    ) -> None:
        self.columns = columns
        self.checkpointing = checkpointing
        self.rewind_ms: int | None = None
        self.input_log = InputLog()
        self._request_checkpoint = request_checkpoint
        self.positions: dict[str, Any] = {}
        self.moved_splits: set[str] = set()
        self.backlog: dict[str, int] = {}
        self.caught_up = False
        self.pace = Pace(task.head.context.batch_size)
        self._task = task
        self._on_caught_up = on_caught_up
        self._stamp = task.head if isinstance(task.head, StampEventTime) else None
        self._share = share
        # Ingestion time needs no split: it follows the clock.
        self._may_idle = share.workers > 1 and not isinstance(task.head, StampIngestionTime)
        self._idle = False
        self.unfinished: set[str] = set()
        # The splits that have a backlog, until the source has caught up.
        self._behind: set[str] = set()

    @property
    def limit(self) -> int:
        return max(1, min(self.pace.size, self._task.credit(), self._task.inputs.channels[0].fitting))

    def owns(self, split: str) -> bool:
        share = self._share
        return share.workers == 1 or share.owner(self._task.head.context.step, split) == share.worker

    def add_split(self, split: str) -> None:
        self.hear(split)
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
        if not self.caught_up:
            self._behind.update(backlog)
            self._behind.difference_update(split for split, amount in backlog.items() if not amount)
            if not self._behind:
                self.caught_up = True
                self._on_caught_up()

    def finish_split(self, split: str) -> None:
        self.backlog.pop(split, None)
        self._behind.discard(split)
        self.unfinished.discard(split)
        self._announce_idleness()

    def hear(self, split: str) -> None:
        self.unfinished.add(split)
        self._announce_idleness()

    def request_checkpoint(self) -> None:
        self.input_log.note_request()
        self._request_checkpoint()

    def watermark_ms(self, split: str) -> int | None:
        known = None if self._stamp is None else self._stamp.splits.unfinished.get(split)
        return None if known is None or known.watermark == START_OF_TIME else known.watermark

    def note_rewind(self, to_ms: int) -> None:
        self.rewind_ms = max(0, to_ms)

    def on_opened(self) -> None:
        """A stored split that the source no longer has would keep the watermark back for ever."""
        if self._stamp is not None and (self.unfinished or self._share.workers > 1):
            queued = {batch.origin.split for batch in self._task.waiting() if batch.origin}
            self._stamp.splits.keep_only(self.unfinished | queued)
        self._announce_idleness()

    def _announce_idleness(self) -> None:
        """A worker without splits must not hold back the watermark of those that have some."""
        if self._may_idle and self._idle == bool(self.unfinished):
            self._idle = not self.unfinished
            self._task.inputs.channels[0].put_signal(Signal.IDLE if self._idle else Signal.ACTIVE)
