"""Formats whose schemas live on a server. They ask it beforehand, so that no record ever waits or fails for it.

The source and the sink call their methods, which have underscores because they are not for users.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Literal

from ..outages import Health
from ..typevars import V_co


class RemoteDecoder(ABC, Generic[V_co]):
    @abstractmethod
    def _describe(self) -> Mapping[str, object]: ...

    @abstractmethod
    async def _open(self) -> None:
        """Fails the start if the server cannot be used."""

    @abstractmethod
    def _missing(self, values: Iterable[bytes | None]) -> set[bytes]:
        """What has to be fetched before these values are decoded."""

    @abstractmethod
    async def _fetch(self, missing: set[bytes], health: Health) -> None:
        """Waits out an outage. An error fails the job, and does not follow `on_error`."""

    @abstractmethod
    def _decode(self, data: bytes) -> V_co: ...


class RemoteEncoder(ABC):
    @abstractmethod
    def _describe(self) -> Mapping[str, object]: ...

    @abstractmethod
    async def _open(self, topic: str | None, part: Literal["key", "value"]) -> Callable[[Any], bytes | None]:
        """Returns the function that encodes a record. `topic` is None if a function picks it."""
