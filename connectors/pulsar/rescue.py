"""Finds the message that follows a gap in which the client has dropped something.

The client drops a chunk if it lacks those before it: it began after them, reconnected, or gave them up after a minute.
It also drops a message of which the producer has sent a chunk twice. Each needs another way of reading the gap again.
"""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from .client_log import Drop
from .ids import BEGINNING, Entry, entry_of, in_chunks
from .scan import Scan, SideLink
from .subscription import Subscription

# In a longer scan the client can give up a message's first chunks before it comes to the last. It has no setting.
_LONGEST_SCAN_SECONDS = 60.0
_FIRST_STEP_BACK = 64
_GROWTH = 8


class Loss(Enum):
    DAMAGED = "has a damaged message at {}:{}, which the client cannot read"
    HEADLESS = "no longer has the first chunks of the message that has a chunk at {}:{}"
    SPREAD = "has a message with a chunk at {}:{} and earlier ones too far back for the client to join them"
    TANGLED = "has a message with a chunk at {}:{} that was sent again in a way that the client cannot join"


@dataclass
class _Findings:
    drops: list[Drop]
    joined: list[tuple[Entry, str]]
    """The last chunk and the producer of each message that the client has joined."""
    seconds: float


@dataclass
class Rescue:
    """It looks at what follows `after`, until it meets a message, or the drop of `until` or of a later entry."""

    link: SideLink
    split: str
    subscription: Subscription
    after: Any
    until: Entry
    kept_from: Entry
    """Where the subscription stands."""
    vacate: Callable[[], Awaitable[None]]
    """Frees the subscription for another consumer."""
    patience: float = math.inf
    message: Any = field(default=None, init=False)
    unfinished: bool = field(default=False, init=False)
    """The partition ends with a part of a message, and nothing has come for `patience` seconds."""

    async def run(self) -> list[tuple[Loss, Entry]]:
        """Returns what cannot be read before `message`."""
        try:
            survey = await self._scan(self.kept_from)
            lost = [(Loss.DAMAGED, drop) for drop in survey.drops if drop.uuid is None]
            for uuid in dict.fromkeys(drop.uuid for drop in survey.drops if self._matters(drop)):
                if uuid is not None and (loss := await self._join(uuid, survey)):
                    lost += [(loss, drop) for drop in survey.drops if drop.uuid == uuid and self._matters(drop)][:1]
            return [(loss, drop.entry) for loss, drop in lost if self._matters(drop)]
        finally:
            await self.link.close()

    async def _join(self, uuid: str, scan: _Findings) -> Loss | None:
        start, earlier, subscribed = self.kept_from, _further_back(self.kept_from), False
        repeated: set[Entry] = set()
        suspects: set[Entry] = set()
        while drop := await self._cause(uuid, scan):
            if not drop.misfit:
                if scan.seconds > _LONGEST_SCAN_SECONDS:
                    return Loss.SPREAD
                if back := next(earlier, None):
                    start = back
                elif subscribed:
                    return Loss.HEADLESS
                else:  # A reader joins only ten messages at a time.
                    subscribed = True
            elif drop.chunk == 0 and start < drop.entry:  # The producer has begun again.
                start, earlier = drop.entry, iter(())
            elif drop.entry in repeated:
                return Loss.TANGLED
            elif drop.entry in suspects:  # Only a subscription can leave entries out.
                repeated.add(drop.entry)
                subscribed = True
            else:  # A reconnection of the scan itself looks the same, once.
                suspects.add(drop.entry)
            if subscribed and start[0] > self.kept_from[0] >= 0:  # The broker could delete what the job still needs.
                return Loss.TANGLED
            scan = await self._scan(start, repeated if subscribed else None)
        return None

    async def _cause(self, uuid: str, scan: _Findings) -> Drop | None:
        """The drop with which the client began to lose this message, unless it only dropped repeats of a whole one."""
        cause, whole = None, False
        for drop in scan.drops:
            if drop.uuid != uuid:
                continue
            if drop.misfit:
                cause, whole = drop, False
            if self._matters(drop):
                whole = whole or await self._was_joined(uuid, scan, cause, drop)
                if not whole:
                    return cause or drop
        return None

    async def _was_joined(self, uuid: str, scan: _Findings, cause: Drop | None, drop: Drop) -> bool:
        """The client tells a message's uuid only when it drops a chunk, so it is given the last one alone."""
        for entry, producer in reversed(scan.joined):
            if entry < drop.entry and (cause is None or cause.entry < entry) and uuid.startswith(producer):
                probe = Scan(self.link, self.split, self.subscription, lambda message: True, lambda drop: True)
                await probe.read_from(entry, queue_size=1)
                found = next((each.uuid for each in probe.drops if each.entry == entry), None) or ""
                if (len(found), found) <= (len(uuid), uuid):  # A uuid ends with the producer's sequence id.
                    return found == uuid
        return False

    def _matters(self, drop: Drop) -> bool:
        before_the_message = self.message is None or drop.entry < entry_of(self.message.message_id())
        return entry_of(self.after) < drop.entry <= self.until and before_the_message

    async def _scan(self, start: Entry, without: set[Entry] | None = None) -> _Findings:
        """With `without` it reads on the job's subscription, and leaves those entries out."""
        joined, began = [], time.monotonic()

        def follows(message: Any) -> bool:
            identity = message.message_id()
            if identity.batch_index() < 0 and in_chunks(identity):
                joined.append((entry_of(identity), message.producer_name()))
            return bool(self.after < identity)

        scan = Scan(
            self.link, self.split, self.subscription, follows, lambda drop: drop.entry >= self.until, self.patience
        )
        if without is not None:
            await self.vacate()
            await scan.consume_from(start, without)
        else:
            await scan.read_from(start)
        self.unfinished = scan.silent
        if scan.message and (self.message is None or scan.message.message_id() < self.message.message_id()):
            self.message = scan.message
        return _Findings(scan.drops, joined, time.monotonic() - began)


def _further_back(start: Entry) -> Iterator[Entry]:
    (ledger, entry), step = start, _FIRST_STEP_BACK
    while entry > 0:
        entry, step = max(0, entry - step), step * _GROWTH
        yield ledger, entry
    step = 1
    while ledger >= 0:
        ledger, step = ledger - step, step * _GROWTH
        yield (ledger, 0) if ledger >= 0 else entry_of(BEGINNING)
