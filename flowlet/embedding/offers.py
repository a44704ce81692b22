"""An inbox's records: those that wait for credit, and those that wait for a checkpoint."""

import asyncio
import math
import pickle
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowlet.core.errors import ConnectorError, message_of
from flowlet.core.flat import copier_of
from flowlet.state import codec
from flowlet.state.unpickling import loads

from .errors import InboxClosed, InboxFull, InboxUnconfirmed, Unloadable, not_accepted, unconfirmed

# The job needs some rounds of the loop to show that it has credit, however short a timeout is.
_ROUNDS_OF_GRACE = 16

# Each of a list of records.
Pickles = tuple[bytes, ...]
# Those, or copies that nothing else has.
Original = Pickles | list[Any]


@dataclass(eq=False, slots=True)
class Offer:
    """One call of `send`, `send_many` or `ask`. A sender that is cancelled cancels `outcome`."""

    records: list[Any]
    ids: list[Any] | None
    # Durable records as they were sent, since steps may change them before a restart asks for them again.
    original: Original | None
    outcome: asyncio.Future[None]
    # False while a question hopes to share a checkpoint with its answer.
    urgent: bool = True
    taken: bool = False
    expiry: asyncio.Handle | None = None

    def stop_timer(self) -> None:
        if self.expiry is not None:
            self.expiry.cancel()


def pack(records: list[Any]) -> bytes:
    """For another process, whose classes may have other fields."""
    try:
        return codec.dumps(records)
    except Exception as error:
        raise _does_not_pickle(records, error) from error


def copied(records: list[Any]) -> tuple[list[Any], Original]:
    """Through pickle, unless they are flat. One that did not make the trip would fail a checkpoint, or its recovery."""
    if (copies := _flat_copies(records)) is not None:
        return copies
    try:
        pickled = pickle.dumps(records, pickle.HIGHEST_PROTOCOL)
        return pickle.loads(pickled), (pickled,)
    except Exception as error:
        raise _does_not_pickle(records, error) from error


def _flat_copies(records: list[Any]) -> tuple[list[Any], Original] | None:
    first, second, copier = [], [], None
    kind: Any = None
    for record in records:
        if type(record) is not kind:
            kind = type(record)
            # A flat record pickles if its class can be found by its name, which a reload can change.
            is_found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
            copier = copier_of(kind) if is_found else None
        if copier is None or not copier.is_flat(record):
            return None
        first.append(copier.copy(record))
        second.append(copier.copy(record))
    return first, second


def unpack(pickles: Pickles) -> list[Any]:
    try:
        return [record for pickled in pickles for record in loads(pickled)]
    except Exception as error:
        problem = f"the process that runs the job cannot load it ({type(error).__name__}: {message_of(error)})"
        raise Unloadable(not_accepted(f"{problem}. Send plain data, or a class that both import")) from None


def _does_not_pickle(records: list[Any], error: Exception) -> ConnectorError:
    kinds = " or ".join(sorted({type(record).__name__ for record in records}))
    return ConnectorError(
        not_accepted(
            f"a checkpoint could not store this {kinds}, because it does not pickle ({error}). "
            "Use plain data, or classes defined at the top of a module"
        )
    )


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

    def take(self, most: float) -> list[Offer]:
        """Whole offers, until they have so many records."""
        taken: list[Offer] = []
        while self._offers and most > 0:
            offer, _ = self._offers.popitem(last=False)
            offer.stop_timer()
            if not offer.outcome.done():
                taken.append(offer)
                most -= len(offer.records)
        return taken

    def refuse(self, reason: str, failure: BaseException | None = None) -> None:
        _fail(self.take(math.inf), InboxClosed, not_accepted(reason, failure), failure)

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
        """Gives back the offers that a restart has rolled back, each with its records as they were sent."""
        offers = self._pop_up_to(math.inf)
        for offer in offers:
            assert offer.original is not None
            offer.records = unpack(offer.original) if isinstance(offer.original, tuple) else copied(offer.original)[0]
            offer.urgent, offer.taken = True, False
        return offers

    def give_up(self, failure: BaseException | None) -> None:
        reason = f"then it failed: {failure}" if failure else "it ended before a checkpoint confirmed it"
        _fail(self._pop_up_to(math.inf), InboxUnconfirmed, unconfirmed(f"the job took it, but {reason}"), failure)

    def _expire(self, position: int) -> None:
        self.trouble = f"no checkpoint has succeeded within {self._patience:g} s (the job's log says why)"
        _fail(self._pop_up_to(position), InboxUnconfirmed, unconfirmed(f"the job took it, but {self.trouble}"))

    def _pop_up_to(self, position: float) -> list[Offer]:
        """Leaves out those whose senders have gone."""
        offers: list[Offer] = []
        while self._receipts and self._receipts[0].position <= position:
            receipt = self._receipts.popleft()
            receipt.expiry.cancel()
            offers += [offer for offer in receipt.offers if not offer.outcome.done()]
        return offers
