"""All that a cluster needs from the place where its workers run: to start them, and to call them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from flowlet.core.peer import Peer

# Makes a Worker on its process's event loop. It gets all workers, and on Ray a scratch folder on its node.
Make = Callable[[Sequence[Peer], Path | None], object]


class Handle(Peer, Protocol):
    """A worker, as its supervisor knows it."""

    async def replace(self) -> None:
        """Ends its process if that still runs, and returns when a new Worker answers at the same address."""


class Launcher(Protocol):
    def launch(self, count: int, *, briefly: bool = False) -> AbstractAsyncContextManager[Sequence[Handle]]:
        """Gives so many Workers that can reach each other, and none outlives the block or this process.

        Those that run only `briefly`, to empty an old layout, reserve no core.
        """
