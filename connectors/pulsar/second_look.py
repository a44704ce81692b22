"""Accounts for a gap between two messages before the job passes it.

A message in a gap was either dropped by the client, whose log says so, or never sent, which a witness finds out. All
else that a gap can hold is harmless: markers, aborted transactions, and the chunks of a message that is not whole yet.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from flowlet import connector_log

from ..brokers import report_loss
from .client_log import Listener
from .ids import BEGINNING, Entry, entry_of, id_of, spell
from .rescue import Loss, Rescue
from .scan import SideLink
from .subscription import Subscription
from .witness import Unconfirmed, Witness

_NOWHERE = entry_of(BEGINNING)


class SecondLook:
    def __init__(
        self, side: SideLink, split: str, subscription: Subscription, vacate: Callable[[], Awaitable[None]]
    ) -> None:
        self.caught_up_at: Entry | None = None
        """The job stood at the partition's end there, so the broker sent the next entry as soon as it had it."""
        self._config, self._split, self._subscription, self._vacate = side.config, split, subscription, vacate
        self._witness = Witness(side, split, subscription, vacate)
        self._listener = Listener()
        self._dropped: set[Entry] = set()
        """It can hold those of other consumers in the process, which only costs a look."""
        self._settled = _NOWHERE
        self._silent_at: Entry | None = None
        self._origin: Any = None

    def begin_amid(self, origin: Any) -> None:
        """The job is new, and the partition is not. It may begin with the rest of a message that was cut in two."""
        self._origin = origin

    def start_over(self) -> None:
        self._settled, self._origin = _NOWHERE, None

    def dropped(self, read: Any, goal: Any = None) -> list[Entry]:
        """The drops after `read` and up to `goal` that no look has settled, in order."""
        passed = max(entry_of(read), self._settled)
        self._dropped.update(drop.entry for drop in self._listener.take())
        self._dropped = {entry for entry in self._dropped if entry > passed}
        return sorted(entry for entry in self._dropped if goal is None or entry <= entry_of(goal))

    def forget_foreign(self, dropped: list[Entry], end: Any) -> None:
        """What was dropped before the broker told the partition's end cannot lie beyond it."""
        if end != BEGINNING:
            self._dropped.difference_update(entry for entry in dropped if entry > entry_of(end))

    def expects_more(self, read: Any, goal: Any) -> bool:
        return bool(read < goal and self._settled < entry_of(goal))

    async def confirm(
        self, read: Any, received: list[Any], stop: Any, kept_from: Entry, idle_seconds: float
    ) -> tuple[list[Any], Any]:
        """Returns the unread messages, with any that it has rescued, and the id up to which none is missing."""
        messages, ids = _unread(read, received)
        self._witness.kept_from = kept_from
        dropped, settled = self.dropped(read, stop), self._settled
        losses: list[tuple[Loss, Entry]] = []
        if in_gap := [entry for entry in dropped if not ids or entry < entry_of(ids[0])]:
            settled = in_gap[-1]
            # A bounded read cannot wait for a next message that may never come.
            timeout = math.inf if ids or stop is None else self._config.client["operation_timeout_seconds"]
            rescued, losses = await self._rescue(read, settled, kept_from, idle_seconds + timeout)
            if rescued is not None and entry_of(identity := rescued.message_id()) <= settled:
                messages, ids, settled = [rescued, *messages], [identity, *ids], entry_of(identity)
        # The next drop needs a look of its own.
        if later := [entry for entry in dropped if entry > settled]:
            ids = [identity for identity in ids if entry_of(identity) <= later[0]]
        if ids:
            ids = await self._ask_witness(read, ids)
        elif in_gap and _NOWHERE[0] < read.ledger_id() < settled[0]:
            await self._require_ledger(read)
        for loss, entry in losses:
            await self._report(loss, entry)
        if ids and self._origin is not None and self._origin == BEGINNING:
            self._origin = ids[0]
        self._settled = settled
        return messages, ids[-1] if ids else BEGINNING

    async def _rescue(
        self, read: Any, until: Entry, kept_from: Entry, patience: float
    ) -> tuple[Any, list[tuple[Loss, Entry]]]:
        self.caught_up_at = None  # That the broker has sent it does not help if the client has dropped it.
        after = read if self._settled <= entry_of(read) else id_of(self._settled)
        side = SideLink(self._config)
        rescue = Rescue(side, self._split, self._subscription, after, until, kept_from, self._vacate, patience)
        losses = await rescue.run()
        if rescue.unfinished:
            # Silence counts once a new consumer has been sent the same entries in less time than it has lasted.
            if self._silent_at != until:
                self._silent_at = until
                self._dropped.clear()
                raise Unconfirmed
            connector_log.warning("%s ends with a part of a message, which is not read", self._split)
        return rescue.message, losses

    async def _ask_witness(self, read: Any, ids: list[Any]) -> list[Any]:
        if await self._witness.confirm(read, ids):
            return ids
        if self.caught_up_at == entry_of(read):
            return ids[:1]
        self._report_deleted(read)
        return ids

    async def _require_ledger(self, read: Any) -> None:
        if self.caught_up_at != entry_of(read) and not await self._witness.has_ledger_of(read):
            self._report_deleted(read)

    def _report_deleted(self, read: Any) -> None:
        what = (
            f"no longer has the message {spell(read)}, at which this job is: unread messages after it may have been "
            "deleted, as by a TTL or a backlog quota"
        )
        report_loss(self._split, what, self._subscription.skip_lost)

    async def _report(self, loss: Loss, entry: Entry) -> None:
        what, origin = loss.value.format(*entry), self._origin
        if (
            loss is Loss.HEADLESS
            and origin is not None
            and (origin == BEGINNING or await self._witness.has_ledger_of(origin))
        ):
            connector_log.warning("%s %s, which is older than this job and is not read", self._split, what)
        else:
            report_loss(self._split, what, self._subscription.skip_lost)


def _unread(read: Any, received: list[Any]) -> tuple[list[Any], list[Any]]:
    messages, ids = [], []
    for message in received:
        if read < (identity := message.message_id()):
            messages.append(message)
            ids.append(read := identity)
    return messages, ids
