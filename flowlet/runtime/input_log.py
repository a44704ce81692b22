"""What an inbox has accepted since the last cut, as it was before any step could change it."""

from contextlib import suppress

from flowlet.core.batch import Batch
from flowlet.state import codec

# A larger batch would hold the event loop while it is encoded.
_MOST_RECORDS = 2048


class InputLog:
    """`batches` are those that no checkpoint has taken, each with its length. It is None once one is missing.

    Encoding costs time, so it keeps a batch only if its source has just asked for a checkpoint.
    """

    def __init__(self) -> None:
        self.batches: list[tuple[bytes, int]] | None = None
        self._asked = False

    def begin(self, wanted: bool) -> None:
        """At a cut."""
        self.batches, self._asked = [] if wanted else None, False

    def note_request(self) -> None:
        self._asked = True

    def add(self, batch: Batch | None) -> None:
        """None stands for a chunk that is more than its records."""
        batches, asked = self.batches, self._asked
        self.batches, self._asked = None, False
        if batches is not None and asked and batch and len(batch) <= _MOST_RECORDS:
            with suppress(Exception):  # The whole checkpoint that follows reports it.
                batches.append((codec.dumps(batch.to_stored()), len(batch)))
                self.batches = batches

    def take(self) -> list[tuple[bytes, int]]:
        assert self.batches is not None
        taken, self.batches = self.batches, []
        return taken
