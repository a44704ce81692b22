"""One run's ends of the exchanges."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import anyio

from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.errors import StateError
from flowlet.core.peer import Peer, Unreachable

from .incoming import Incoming
from .outgoing import Outgoing

_ASK_AGAIN_SECONDS = 0.5

# An exchange, by the name of the step that sends, and the worker at the other end.
End = tuple[str, int]
# An exchange, the worker that sends, and the one that receives.
Route = tuple[str, int, int]


class Tally(NamedTuple):
    """How many packets a worker has sent and taken on each route, at an instant when nothing was on its way in it."""

    sent: dict[Route, int]
    taken: dict[Route, int]


def all_empty(tallies: Sequence[Tally | None]) -> bool:
    """If every route adds up, these instants together are a state that the job could have been in, and was at rest."""
    known = [tally for tally in tallies if tally is not None]
    sent = {route: count for tally in known for route, count in tally.sent.items() if count}
    taken = {route: count for tally in known for route, count in tally.taken.items() if count}
    return len(known) == len(tallies) and sent == taken


class Exchanges:
    """Owns the ends, and answers the peers. A job of one worker has none."""

    def __init__(self, worker: int, conditions: Conditions) -> None:
        self.outgoing: dict[End, Outgoing] = {}
        self.incoming: dict[End, Incoming] = {}
        self._worker = worker
        self._conditions = conditions
        self._open = False

    @property
    def changed(self) -> bool:
        ends = self.outgoing.values()
        return any(end.unsealed for end in ends) or any(end.moved for end in self.incoming.values())

    @property
    def delivered(self) -> bool:
        return all(end.empty for end in self.outgoing.values())

    def tally(self) -> Tally:
        return Tally(
            {(step, self._worker, peer): end.next for (step, peer), end in self.outgoing.items()},
            {(step, peer, self._worker): end.packet for (step, peer), end in self.incoming.items()},
        )

    def open(self, peers: Sequence[Peer], clock: Clock) -> Iterator[tuple[str, Callable[[], Awaitable[None]]]]:
        """Once all is restored. Gives the child tasks to start, each with its step."""
        self._open = True
        for end in self.incoming.values():
            for child in (end.fetch, end.acknowledge):
                yield end.channel.id.receiver, partial(child, peers[end.peer], clock)

    def close(self) -> None:
        self._open = False

    async def fetch(self, step: str, peer: int, durable: int, number: int) -> list[bytes]:
        end = self._end(step, peer, number)
        self.acknowledge(step, peer, durable)
        # An earlier run may have heard a later acknowledgement than this call's. The next call repeats that.
        forgetful = end.first < min(number, end.current_from)
        with anyio.move_on_after(_ASK_AGAIN_SECONDS if forgetful else None):
            await self._conditions.until(lambda: not self._open or end.has(number))
        if number < self._end(step, peer, number).first:
            raise mismatch(step, peer, self._worker)  # Or the call is an old one, and nobody waits for its answer.
        return end.packets_from(number)

    def current_from(self, step: str, peer: int) -> int:
        return self._end(step, peer, 0).current_from

    def acknowledge(self, step: str, peer: int, durable: int) -> None:
        self._end(step, peer, durable).acknowledge(durable)
        self._conditions.notify()

    def _end(self, step: str, peer: int, reached: int) -> Outgoing:
        if not self._open:
            raise Unreachable(f"worker {self._worker} is not at work")
        if (end := self.outgoing.get((step, peer))) is None:
            raise StateError(f"workers {peer} and {self._worker} run different flows: only one has the step {step!r}")
        if reached > end.released:
            raise mismatch(step, self._worker, peer)
        return end


def mismatch(step: str, behind: int, ahead: int) -> StateError:
    return StateError(
        f"the store of worker {behind} is behind what worker {ahead} knows of step {step!r}: was an older copy of it "
        "restored? The workers' stores count only together. Restore them all, or start from a savepoint"
    )
