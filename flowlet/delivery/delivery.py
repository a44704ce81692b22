"""The one door between checkpoints and the outside world."""

from collections.abc import Collection, Mapping
from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.core.sink import TransactionalSink
from flowlet.runtime.exchanges import End
from flowlet.runtime.execution import Execution
from flowlet.runtime.incoming import IncomingSnapshot
from flowlet.runtime.reader import Reader, SourceSnapshot

from .committer import Committer


class Acknowledger:
    """Keeps a source's positions by checkpoint, and passes on the newest that are durable."""

    def __init__(self, reader: Reader, conditions: Conditions) -> None:
        self.reader = reader
        self._conditions = conditions
        self._sealed: dict[int, dict[str, Any]] = {}
        self._durable: dict[str, Any] | None = None

    @property
    def done(self) -> bool:
        return self._durable is None

    def seal(self, checkpoint: int, positions: dict[str, Any]) -> None:
        if self.reader.opened:
            self._sealed[checkpoint] = positions

    def release(self, up_to: int) -> None:
        for checkpoint in [number for number in self._sealed if number <= up_to]:
            self._durable = self._sealed.pop(checkpoint)

    async def run(self) -> None:
        while True:
            await self._conditions.until(lambda: not self.done)
            positions = self._durable
            assert positions is not None
            await self.reader.source.commit(positions)
            if self._durable is positions:
                self._durable = None
                self._conditions.notify()


class Delivery:
    """Owns a run's committers and acknowledgers, by step.

    A checkpoint seals what its cuts cover. Nothing that is sealed reaches a target, a source or a peer until the
    checkpoint is released, except the output of an eager sink.
    """

    def __init__(self, execution: Execution, store_id: str) -> None:
        self._exchanges = execution.exchanges
        here = (step for step in execution.plan.steps.values() if step.here)
        sinks = (step for step in here if isinstance(step.node.connector, TransactionalSink))
        self.committers = {step.name: Committer(step, execution, store_id) for step in sinks}
        self.outboxes = {name: committer.outbox for name, committer in self.committers.items()}
        readers = execution.readers.values() if execution.store else ()
        self.acknowledgers = {reader.name: Acknowledger(reader, execution.conditions) for reader in readers}

    @property
    def changed(self) -> bool:
        return any(outbox.changed for outbox in self.outboxes.values())

    @property
    def done(self) -> bool:
        return all(each.done for group in (self.committers, self.acknowledgers) for each in group.values())

    def seal(
        self, checkpoint: int, sources: Mapping[str, SourceSnapshot], taken: Mapping[End, IncomingSnapshot]
    ) -> None:
        """Is called when every task has been cut. An attempt that fails leaves its number to the next."""
        for committer in self.committers.values():
            committer.seal(checkpoint)
        for name, acknowledger in self.acknowledgers.items():
            acknowledger.seal(checkpoint, sources[name].positions)
        for outgoing in self._exchanges.outgoing.values():
            outgoing.seal(checkpoint)
        for end, incoming in self._exchanges.incoming.items():
            incoming.seal(checkpoint, taken[end].packet)

    def seal_positions(self, checkpoint: int, sources: Collection[str]) -> None:
        """For a checkpoint that has these sources' records so far, and cuts nothing else."""
        for name in sources:
            acknowledger = self.acknowledgers[name]
            acknowledger.seal(checkpoint, dict(acknowledger.reader.progress.positions))

    def release(self, up_to: int) -> None:
        """The checkpoints up to this one are durable."""
        for outbox in self.outboxes.values():
            outbox.release(up_to)
        for acknowledger in self.acknowledgers.values():
            acknowledger.release(up_to)
        for outgoing in self._exchanges.outgoing.values():
            outgoing.release(up_to)
        for incoming in self._exchanges.incoming.values():
            incoming.release(up_to)
