"""Sinks for looking at records."""

import sys
from collections.abc import Callable, Mapping
from io import StringIO
from typing import TextIO

import anyio

from flowlet import Sink

from ..arguments import name_of, require_function
from ..typevars import T


class ListSink(Sink[T]):
    """Appends every record to `items`."""

    embedded = True

    def __init__(self) -> None:
        self.items: list[T] = []

    async def write(self, records: list[T]) -> None:
        self.items += records


class PrintSink(Sink[T]):
    """Prints `format(record)` for every record, to standard output or to `file`. It does not wait for a checkpoint."""

    def __init__(self, format: Callable[[T], object] = str, *, file: TextIO | None = None) -> None:
        require_function(format, "PrintSink's format")
        self._format = format
        self._file = file
        self.embedded = isinstance(file, StringIO)

    def describe(self) -> Mapping[str, object]:
        file = "standard output" if self._file is None else getattr(self._file, "name", type(self._file).__name__)
        return {"format": name_of(self._format), "file": file}

    async def write(self, records: list[T]) -> None:
        text = "".join([f"{self._format(record)}\n" for record in records])
        # A full pipe, as behind a pager, must hold up neither the event loop nor a stop.
        await anyio.to_thread.run_sync(self._print, text, abandon_on_cancel=True)

    def _print(self, text: str) -> None:
        file = sys.stdout if self._file is None else self._file
        file.write(text)
        file.flush()
