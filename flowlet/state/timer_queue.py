"""Timer tables that a loop can consult for every record."""

from typing import Any

from flowlet.core.keys import encode_key, key_group
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.store import addresses

from .timers import Due, TimerTable

NEVER = END_OF_TIME + 1


class TimerQueue(TimerTable):
    kind = "agenda"

    # Nothing is due before this. `look` makes it exact.
    next_ms = START_OF_TIME

    def look(self) -> int:
        self.due_by(START_OF_TIME)
        return self.next_ms

    def due_by(self, time: int) -> Due | None:
        """The earliest entry, if it is due at `time`."""
        due = self.first()
        self.next_ms = NEVER if due is None else due[0]
        return due if self.next_ms <= time else None

    def put(self, key: Due, value: Any) -> None:
        if key[0] < self.next_ms:
            self.next_ms = key[0]
        TimerTable.put(self, key, value)


class PairTimerQueue(TimerQueue):
    """`{(time, (key, subkey)): value}`, in the key's group."""

    kind = "pair agenda"

    @staticmethod
    def group_of(key: Due) -> int:
        return key_group(key[1][0])

    def _address(self, key: Due) -> bytes:
        time, (owner, subkey) = key
        return self._cold + addresses.time(time) + addresses.group_and_key(owner) + addresses.fit(encode_key(subkey))
