"""An inbox's records: those that wait for credit, and those that wait for a checkpoint."""

import asyncio
import math
import pickle
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .errors import InboxClosed, InboxFull, InboxUnconfirmed

# The job needs some rounds of the loop to show that it has credit, however short a timeout is.
_ROUNDS_OF_GRACE = 16
_UNKNOWN = "it is unknown whether the record will count: the job took it, but "


@dataclass(eq=False, slots=True)
class Offer:
    """One call of `send`. A sender that is cancelled cancels `outcome`."""

    record: Any
    # A durable record as it was sent, since steps may change it before a restart asks for it again.
    pickled: bytes | None
    outcome: asyncio.Future[None]
    expiry: asyncio.Handle | None = None

    def stop_timer(self) -> None:
        if self.expiry is not None:
            self.expiry.cancel()


def not_accepted(reason: str, failure: BaseException | None = None) -> str:
    return f"the record was not accepted: {reason}" + (f": {failure}" if failure else "")


def _fail(offers: Iterable[Offer], kind: type[Exception], message: str, cause: BaseException | None = None) -> None:
    for offer in offers:
        if not offer.outcome.done():
            error = kind(message)
            error.__cause__ = cause
            offer.outcome.set_exception(error)


class Line:
    """The offers that the job has not taken. Nothing here is accepted, so a stop has nothing here to lose."""

    def __init__(self) -> None:
        self._offers: OrderedDict[Offer, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._offers)

    def join(self, offer: Offer, timeout: float | None) -> None:
        self._offers[offer] = None
        if timeout is not None:
            offer.expiry = offer.outcome.get_loop().call_later(timeout, self._expire, offer, timeout, _ROUNDS_OF_GRACE)

    def put_back(self, offers: list[Offer]) -> None:
        for offer in reversed(offers):
            self._offers[offer] = None
            self._offers.move_to_end(offer, last=False)

    def leave(self, offer: Offer) -> None:
        self._offers.pop(offer, None)
        offer.stop_timer()

    def take(self, most: int) -> list[Offer]:
        taken: list[Offer] = []
        while self._offers and len(taken) < most:
            offer, _ = self._offers.popitem(last=False)
            offer.stop_timer()
            if not offer.outcome.done():
                taken.append(offer)
        return taken

    def refuse(self, reason: str, failure: BaseException | None = None) -> None:
        _fail(self.take(len(self)), InboxClosed, not_accepted(reason, failure), failure)

    def _expire(self, offer: Offer, timeout: float, rounds: int) -> None:
        if rounds:
            offer.expiry = offer.outcome.get_loop().call_soon(self._expire, offer, timeout, rounds - 1)
        else:
            _fail([offer], InboxFull, not_accepted(f"the job had no room for it within {timeout:g} s"))


class _Receipt(NamedTuple):
    position: int
    offers: list[Offer]
    expiry: asyncio.Handle


class Receipts:
    """The durable offers that the job has taken, by the position that a checkpoint must reach."""

    def __init__(self, patience: float) -> None:
        # Why durable records are refused: one has waited in vain, and no checkpoint has come since.
        self.trouble: str | None = None
        self._patience = patience
        self._receipts: deque[_Receipt] = deque()

    def add(self, position: int, offers: list[Offer]) -> None:
        expiry = asyncio.get_running_loop().call_later(self._patience, self._expire, position)
        self._receipts.append(_Receipt(position, offers, expiry))

    def confirm(self, position: float) -> None:
        self.trouble = None
        for offer in self._pop_up_to(position):
            offer.outcome.set_result(None)

    def recall(self) -> list[Offer]:
        """Gives back the offers that a restart has rolled back, each with its record as it was sent."""
        offers = self._pop_up_to(math.inf)
        for offer in offers:
            assert offer.pickled is not None
            offer.record = pickle.loads(offer.pickled)
        return offers

    def give_up(self, failure: BaseException | None) -> None:
        reason = f"then it failed: {failure}" if failure else "it ended before a checkpoint confirmed it"
        _fail(self._pop_up_to(math.inf), InboxUnconfirmed, _UNKNOWN + reason, failure)

    def _expire(self, position: int) -> None:
        self.trouble = f"no checkpoint has succeeded within {self._patience:g} s (the job's log says why)"
        _fail(self._pop_up_to(position), InboxUnconfirmed, _UNKNOWN + self.trouble)

    def _pop_up_to(self, position: float) -> list[Offer]:
        """Leaves out those whose senders have gone."""
        offers: list[Offer] = []
        while self._receipts and self._receipts[0].position <= position:
            receipt = self._receipts.popleft()
            receipt.expiry.cancel()
            offers += [offer for offer in receipt.offers if not offer.outcome.done()]
        return offers
