"""Where the chunks of a message that is not whole yet may lie, so that the broker keeps them.

The client joins chunks out of sight, and gives the message the id of the last one. All that shows of the others is a
gap between the ids of two messages. The end of a ledger counts as a gap, since ids do not say where a ledger ends.
A gap that is closed too early costs a longer search, or an error if the broker has deleted the chunks by then.
"""

from collections import deque
from typing import Any

from _pulsar import MessageId

# As long as Pulsar's clients wait for the rest of a message.
_OPEN_MS = 60_000
# A gap stands for those that follow it this closely, which keeps a position small.
_MERGED_MS = 10_000

StoredGaps = tuple[tuple[bytes, int], ...]


class Gaps:
    """The recent ones, each as the id of the message before it and the publish time of the message after it."""

    def __init__(self, stored: StoredGaps = ()) -> None:
        self._open = deque(stored)

    @property
    def stored(self) -> StoredGaps:
        return tuple(self._open)

    def add(self, before: Any, published_ms: int) -> None:
        if not self._open or published_ms - self._open[-1][1] >= _MERGED_MS:
            self._open.append((before.serialize(), published_ms))

    def close_old(self, published_ms: int) -> None:
        # Either way, so that one producer's wrong clock cannot keep a gap open for good.
        while self._open and abs(published_ms - self._open[0][1]) >= _OPEN_MS + _MERGED_MS:
            self._open.popleft()


def resume_from(read: bytes, gaps: StoredGaps) -> Any:
    """The id from which the broker must deliver again, so that every unread message comes whole."""
    return MessageId.deserialize(gaps[0][0] if gaps else read)
