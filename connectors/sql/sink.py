"""What the SQL sinks share: their options, their markers, and how they ride out an outage."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial

from flowlet import ConnectorError, FlowError, MarkerError, SinkContext, Transaction, TransactionalSink, connector_log

from ..arguments import Guarantee, require_guarantee, require_text
from ..markers import NO_MARKER, check_marker
from ..outages import Outage, repeat
from ..typevars import R, T
from .database import Busy, Database, Work
from .publisher import Publisher
from .rows import RowEncoder
from .table import Names, StoredRow

MARKER_TABLE = "flowlet_markers"

_START_PATIENCE_SECONDS = 10.0
# How long a lock may be in the way before the job counts as unhealthy.
_NORMAL_WAIT_SECONDS = 3.0


class SqlSink(TransactionalSink[T]):
    def __init__(
        self,
        table: str,
        key: str | Iterable[str] | None,
        columns: Iterable[str] | None,
        guarantee: Guarantee,
        marker_table: str,
        refused_table: str | None,
        take_over: bool | str,
    ) -> None:
        self._kind = kind = type(self).__name__
        self._table = require_name(table, f"{kind}'s table")
        self._key = () if key is None else _names(key, f"{kind}'s key")
        self._columns = None if columns is None else _names(columns, f"{kind}'s columns")
        if self._columns is not None:
            self._columns += tuple(name for name in self._key if name not in self._columns)
        self._marker_table = require_name(marker_table, f"{kind}'s marker_table")
        self._refused_table = None if refused_table is None else require_name(refused_table, f"{kind}'s refused_table")
        if len({self._table, self._marker_table, self._refused_table}) < 3:
            raise FlowError(f"{kind}'s table, marker_table and refused_table must be different tables")
        require_guarantee(guarantee, take_over, kind)
        self._guarantee, self._take_over = guarantee, take_over
        self.eager = guarantee == "at_least_once"
        self._database: Database | None = None

    @abstractmethod
    def _make_database(self) -> Database: ...

    def describe(self) -> Mapping[str, object]:
        return {
            "table": self._table,
            "key": list(self._key) or None,
            "columns": self._columns and list(self._columns),
            "guarantee": self._guarantee,
            "marker_table": self._marker_table,
            "refused_table": self._refused_table,
            "take_over": self._take_over,
        }

    async def open(self, context: SinkContext) -> None:
        self._database = database = self._make_database()
        table = await self._persist(database.describe, starting=True)
        self._encoder = RowEncoder(table, self._key, self._columns)
        self._checked = context.checkpointing and not self.eager
        # An unchecked marker only settles a lost reply. It must not replace that of an exactly-once run.
        self._name = f"{context.name}/{table.name}" + ("" if self._checked else " (unchecked)")
        self._publisher = Publisher(database, table, self._key, self._name, self._marker_table, self._refused_table)
        self._marker = await self._persist(self._publisher.prepare, starting=True)
        self._taken_over: set[str | None] = set()
        if self._checked:
            words = {"name": self._name, "sink": self._kind, "action": f"write to {self._table!r}", "output": "rows"}
            self._taken_over = check_marker(context, self._marker, self._take_over, **words)

    def encode(self, record: T) -> StoredRow:
        return self._encoder.encode(record)

    async def commit(self, transaction: Transaction) -> str:
        """The position is the last marker that this state has left for an exactly-once run to check."""

        def may_follow(found: str | None) -> bool:
            return found == self._marker if self._checked else found != transaction.marker

        # A marker other than the last one seen comes back here, to be judged on the event loop.
        while not self._is_published(transaction):
            self._marker = await self._persist(partial(self._publisher.publish, transaction, may_follow))
            if refused := self._publisher.refused:
                message = "%s put %d refused row(s) in the table %r. The first: %s"
                connector_log.warning(message, self._name, len(refused), self._refused_table, refused[0])
        self._taken_over.clear()
        return transaction.marker if self._checked else transaction.position or NO_MARKER

    async def close(self) -> None:
        database, self._database, self.problem = self._database, None, None
        if database is not None:
            await database.close()

    def _is_published(self, transaction: Transaction) -> bool:
        if not self._checked or self._marker in self._taken_over:
            return self._marker == transaction.marker
        try:
            return transaction.is_published(self._marker)
        except MarkerError as error:
            raise MarkerError(f"this job is fenced, and stops so that no row is written twice: {error}") from None

    async def _persist(self, work: Work[R], *, starting: bool = False) -> R:
        """Repeats the work through an outage. A start only waits for a lock, since its address may be wrong."""
        database, began, reported = self._database, time.monotonic(), False
        if database is None:
            raise ConnectorError(f"{self._kind} is not open")

        def on_outage(outage: Outage) -> None:
            nonlocal reported
            waited, busy = time.monotonic() - began, isinstance(outage, Busy)
            if waited >= (math.inf if not starting else _START_PATIENCE_SECONDS if busy else 0):
                raise outage
            if not busy or waited >= _NORMAL_WAIT_SECONDS:
                if not reported:
                    connector_log.warning("%s. Trying again until it works", outage)
                self.problem, reported = str(outage), True

        try:
            result = await repeat(partial(database.run, work), on_outage)
        finally:
            self.problem = None
        if reported:
            connector_log.info("%s writes again", self._kind)
        return result


def require_name(name: object, what: str) -> str:
    wanted = "a name, as it is spelled in the database and without quotes"
    return require_text(name, what, wanted, lambda text: text and "\0" not in text)


def _names(names: object, what: str) -> Names:
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    checked = tuple(require_name(name, f"each of {what}") for name in given)
    if not checked or len(set(checked)) < len(checked):
        raise FlowError(f"{what} must name at least one column, and none twice, not {given!r}")
    return checked
