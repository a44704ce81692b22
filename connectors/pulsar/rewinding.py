"""Finds the place in a partition at which a job that is rewound begins."""

from collections.abc import Callable
from typing import Any

from ..arguments import spell_ms
from ..brokers import report_lost_history
from .ids import BEGINNING, Entry, entry_of, id_of
from .link import Trouble
from .scan import Scan, SideLink
from .subscription import Subscription


async def last_before(side: SideLink, split: str, subscription: Subscription, from_ms: int, end: Any) -> Any:
    """The id after which all messages lie that were published from that time on. `end` is that of the last.

    Readers find it, so that the job's subscription lets go of nothing meanwhile.
    """

    async def first(start: Entry, wanted: Callable[[Any], bool], seek_ms: int | None = None) -> Any:
        """None if the partition ends with a part of a message before any is found."""
        patience = side.config.client["operation_timeout_seconds"]
        scan = Scan(side, split, subscription, wanted, lambda drop: drop.entry >= entry_of(end), patience)
        await scan.read_from(start, seek_ms=seek_ms)
        return scan.message

    def is_wanted(message: Any) -> bool:
        return bool(message.publish_timestamp() >= from_ms)

    if (oldest := await first(entry_of(BEGINNING), lambda _: True)) is None:
        raise Trouble(f"Pulsar at {side.config.url} has sent no message of {split}")
    if is_wanted(oldest):
        # Ids do not tell whether it was the topic's first.
        if (published_ms := oldest.publish_timestamp()) > from_ms:
            why = f"the oldest that the broker has is of {spell_ms(published_ms)}"
            report_lost_history(split, from_ms, why, subscription.skip_lost)
        return BEGINNING
    # A seek past the last message would be answered with silence, which a slow broker gives too.
    last = await first(entry_of(end), lambda message: not message.message_id() < end)
    if last is not None and not is_wanted(last):
        return end
    if (found := await first(entry_of(BEGINNING), is_wanted, from_ms)) is None:
        return BEGINNING  # Too early is safe.
    ledger, entry = entry_of(identity := found.message_id())
    before = [id_of((ledger, entry - 1), identity.partition())]

    def is_reached(message: Any) -> bool:
        """The entry before may be a batch, whose last message counts."""
        if earlier := message.message_id() < identity:
            before.append(message.message_id())
        return not earlier

    if entry:
        await first((ledger, entry - 1), is_reached)
    return before[-1]
