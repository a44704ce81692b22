"""Reading a table from the program around the job."""

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from datetime import datetime
from typing import Any, Generic, Protocol, overload

from flowlet.agg.reduce import private_copy
from flowlet.core.errors import FlowError, brief
from flowlet.core.keys import checked_key
from flowlet.core.times import END_OF_TIME, START_OF_TIME, epoch_ms
from flowlet.core.typevars import G, K, V
from flowlet.operators.tables.base import same
from flowlet.plan.graph import Node
from flowlet.state.table import ABSENT


class NamedTable(Generic[K, V]):
    """A Table, as the layers below it know it."""

    def __init__(self, flow: str, node: Node) -> None:
        self._flow = flow
        self._node = node


def name_of(table: NamedTable[Any, Any] | str, job: str, names: Collection[str]) -> str:
    name = table._node.name if isinstance(table, NamedTable) and table._flow == job else table
    if not isinstance(name, str) or name not in names:
        raise FlowError(f"the flow {job!r} has no table {brief(name)}: choose from {list(names)}")
    return name


class Rows(Protocol):
    """One table, wherever its job runs."""

    name: str

    async def get(self, key: Any, fresh: bool = False) -> Any: ...

    async def windows(self, key: Any, starts: range, fresh: bool = False) -> list[tuple[int, Any]]: ...

    def items(self, fresh: bool = False) -> AsyncGenerator[tuple[Any, Any], None]: ...

    def news(self, watched: Any) -> AsyncGenerator[tuple[Any, Any], None]:
        """Of one key, or for None of all. A value may be repeated."""


class TableView(Generic[K, V]):
    """A table's live values, which a crash may take back. Each value is a copy that the caller may change.

    Use it on the job's event loop. It waits while the job starts or restarts, and keeps the last values when the
    job has stopped or finished. A read with `fresh` first waits for every record whose `send` has returned.

    Before the job has started, or after it has failed, reads raise JobError. So does one that needs rows on disk after
    the job has ended. A fresh read waits for no checkpoint or watermark. The job's steps pause while `items` lists the
    keys in memory. A watch of a whole table may repeat a value, and remembers the keys that it has shown. With several
    workers, listings fetch about 256 KiB at a time, so a value is as old as its page.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    async def get(self, key: K, *, fresh: bool = False) -> V | None:
        """The key's value, or None if it has no row."""
        value: V | None = await self._rows.get(self._checked(key), fresh)
        return value

    def items(self, *, fresh: bool = False) -> AsyncGenerator[tuple[K, V], None]:
        """Each `(key, value)`, in no set order. A row that comes or goes meanwhile may be left out."""
        return self._rows.items(fresh)

    async def windows(
        self: "TableView[tuple[G, int], V]",
        key: G,
        start: datetime | int | None = None,
        end: datetime | int | None = None,
        *,
        fresh: bool = False,
    ) -> list[tuple[int, V]]:
        """`(start_ms, value)` for one key's rows of a window's table, in time order.

        It has the windows that start at or after `start` and before `end`, which are aware datetimes or epoch ms.
        """
        starts = range(_ms(start, "start", START_OF_TIME), _ms(end, "end", END_OF_TIME + 1))
        return await self._rows.windows(self._checked(key), starts, fresh)

    @overload
    def watch(self, key: None = None) -> AsyncGenerator[tuple[K, V | None], None]: ...
    @overload
    def watch(self, key: K) -> AsyncGenerator[V | None, None]: ...
    def watch(self, key: K | None = None) -> AsyncGenerator[Any, None]:
        """A key's value, now and whenever it changes; without a key, `(key, value)` for every row in that way.

        None means no row. A slow reader gets only the newest value of each key. It ends when the job does.
        """
        return self._rows.news(None) if key is None else self._watch_one(self._checked(key))

    async def _watch_one(self, key: K) -> AsyncGenerator[V | None, None]:
        last = ABSENT
        async with aclosing(self._rows.news(key)) as news:
            async for _, value in news:
                if not same(last, value):
                    last = private_copy(value)
                    yield value

    def _checked(self, key: object) -> Any:
        try:
            return checked_key(key)
        except (TypeError, ValueError) as error:
            raise FlowError(f"the table {self._rows.name!r} can have no such key: {error}") from None


def _ms(time: datetime | int | None, what: str, default: int) -> int:
    if isinstance(time, datetime) and time.utcoffset() is not None:
        return epoch_ms(time)
    if time is not None and type(time) is not int:
        raise FlowError(f"{what} must be a datetime with a tzinfo, or an int of epoch milliseconds, not {brief(time)}")
    return default if time is None else time
