"""What a sink needs of PostgreSQL or SQLite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from flowlet import ConnectorError

from ..outages import Outage
from ..typevars import R
from .table import Names, Table, Values

Work = Callable[[], Coroutine[Any, Any, R]]


class Busy(Outage):
    """Another transaction is in the way, which is normal for a moment."""


class Refusal(ConnectorError):
    """Some row is to blame. The transaction can go on from its last savepoint."""


class Database(ABC):
    """One connection. All its methods but `run` and `close` are for the work that `run` is given."""

    parameter: str
    """What comes before a parameter's number."""

    @abstractmethod
    async def run(self, work: Work[R]) -> R:
        """Connects if need be, and rolls back whatever `work` leaves open.

        After an Outage, it is unknown whether the transaction that it interrupted was committed.
        """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def query(self, sql: str, *parameters: object) -> Sequence[Any]: ...

    @abstractmethod
    async def describe(self) -> Table:
        """Raises unless the sink's table is there."""

    @abstractmethod
    async def create(self, name: str, columns: str) -> None:
        """Creates a table beside the sink's, unless it is there."""

    @abstractmethod
    async def begin(self, *, check_at_once: bool) -> None:
        """`check_at_once` asks for deferred constraints to be checked by each statement."""

    @abstractmethod
    async def roll_back(self) -> None:
        """If a transaction is open."""

    async def end_frozen_writers(self, name: str) -> None:  # noqa: B027 (SQLite cannot)
        """Ends other sinks' transactions that have written to this table, and whose clients have long been silent."""

    @abstractmethod
    async def write(self, names: Names, rows: list[Values], key: Names) -> None:
        """Inserts, or with a key upserts."""

    @abstractmethod
    async def delete(self, key: Names, rows: list[Values]) -> None: ...
