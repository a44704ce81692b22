"""Whether the broker has kept messages from the job's consumer, as it does for a TTL or a quota.

It then moves the subscription, which leaves a gap like that of a marker. A reader that begins afterwards gets all that
the broker still has, and the broker deletes only whole ledgers, the oldest first.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pulsar import Result

from .client_log import Drop
from .ids import BEGINNING, Entry, ends_its_entry, entry_of
from .link import Trouble
from .scan import Scan, SideLink
from .subscription import Subscription

# The topic is at its limit of consumers, or of subscriptions.
_NO_ROOM = (Result.ConsumerBusy, Result.NotAllowedError)


class Unconfirmed(Exception):
    """The broker has messages that the consumer lacks, or has not answered. A new consumer must read them again."""


@dataclass
class Witness:
    link: SideLink
    split: str
    subscription: Subscription
    vacate: Callable[[], Awaitable[None]]
    """Frees the subscription for another consumer."""

    def __post_init__(self) -> None:
        self.kept_from = entry_of(BEGINNING)
        """Where the subscription stands."""
        self._patience: float = self.link.config.client["operation_timeout_seconds"]

    async def confirm(self, read: Any, following: list[Any]) -> bool:
        """That no message lies between these ids. False if the ledger of `read` is gone, and perhaps messages too."""
        expected, last = following[::-1], following[-1]

        def ends(message: Any) -> bool:
            identity = message.message_id()
            if not read < identity:
                return False
            while expected and expected[-1] < identity:
                expected.pop()
            return len(expected) < 2 or bool(identity < expected[-1])

        ledger, entry = entry_of(read)
        start = ledger, entry + ends_its_entry(read)
        # A message in chunks that began before `read` shows only as the drop of its last chunk.
        scan = await self._scan(ends, lambda drop: drop.entry == entry_of(last), start, len(following) + 1)
        if scan.message is not None and scan.message.message_id() < last:
            raise Unconfirmed
        met_last = any(map(scan.last_drop, scan.drops)) or not last < scan.message.message_id()
        kept = read == BEGINNING or (met_last and last.ledger_id() == ledger) or await self.has_ledger_of(read)
        if kept and not met_last:
            raise Unconfirmed
        return kept

    async def has_ledger_of(self, identity: Any) -> bool:
        """A first chunk shows neither as a message nor as a drop, so it may have to look further back."""
        ledger, entry = entry_of(identity)
        for start in dict.fromkeys([(ledger, max(entry, 0)), (ledger, 0), entry_of(BEGINNING)]):
            scan = await self._scan(lambda message: True, lambda drop: drop.entry[0] == ledger, start, queue_size=1)
            if any(map(scan.last_drop, scan.drops)) or scan.message.message_id().ledger_id() <= ledger:
                return True
        return False

    async def _scan(
        self,
        last_message: Callable[[Any], bool],
        last_drop: Callable[[Drop], bool],
        start: Entry,
        queue_size: int,
    ) -> Scan:
        scan = Scan(self.link, self.split, self.subscription, last_message, last_drop, self._patience)
        try:
            await scan.read_from(start, queue_size)
        except Trouble as trouble:
            if trouble.code not in _NO_ROOM:
                raise
            await self.vacate()
            # From any later entry, the broker could delete what the job still needs.
            await scan.consume_from(min(start, self.kept_from))
        if scan.silent:
            self._patience *= 2  # A large message can take any time.
            raise Unconfirmed
        return scan
