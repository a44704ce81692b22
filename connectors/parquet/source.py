"""The source of Parquet files."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowlet import Chunk, FlowError, Source, SourceContext, run_blocking

from ..arguments import Frame, needs_extra
from ..files.listing import FileQueue
from ..files.urls import locate, location_of

if TYPE_CHECKING:
    from .scan import Scan

_DISK_POLL_SECONDS, _STORE_POLL_SECONDS = 0.25, 2.0
# A large lake is listed less often, so that this takes a tenth of the time at most.
_PAUSE_PER_LISTING = 9


class ParquetSource(Source[dict[str, Any]]):
    """The rows of a Parquet file, a folder, a pattern or a URL. Folders such as `day=2024-01-31` give columns of text.

    It gives frames, and reads only the columns that the flow uses. With `follow` it waits for new files.
    """

    divisible = True
    columnar = True

    def __init__(self, path: str | Path, *, columns: Sequence[str] | None = None, follow: bool = False) -> None:
        with needs_extra("frames", "ParquetSource"):
            for package in ("polars", "pyarrow"):
                if find_spec(package) is None:
                    raise ModuleNotFoundError(name=package)
        self._path = locate(path, "ParquetSource's path")
        self._columns = None if columns is None else _require_names(columns)
        self._follow = follow
        self._scan: Scan | None = None

    def describe(self) -> dict[str, object]:
        return {"path": str(self._path), "columns": self._columns, "follow": self._follow}

    async def open(self, context: SourceContext) -> None:
        await run_blocking(import_module, ".scan", __package__)
        from .scan import Scan

        self._location = location_of(self._path)
        await self._location.open(partial(setattr, self, "problem"))
        self._scan = Scan(self._location, context, self._columns, self._follow)
        await self._look(self._scan, context)

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[dict[str, Any]]]:
        from .scan import SCHEMA

        scan = self._scan
        assert scan is not None
        while True:
            queue, name = FileQueue(scan.due, context), ""
            while queue:
                if not scan.must_go_on(name):
                    name = queue.first()
                split = scan.due[name]
                frame = await self._location.run(scan.take, name, Frame.ROWS_PER_CREDIT * context.limit)
                if scan.table.stored != context.positions.get(SCHEMA):
                    context.set_position(SCHEMA, scan.table.stored)
                finished = split.position.finished
                yield Chunk(
                    [], tuple(split.position), split=name, finished=finished, frame=frame if len(frame) else None
                )
                if finished:
                    queue.remove_first()
                    del scan.due[name]
                context.report_backlog({} if finished else {name: split.backlog})
            if not self._follow:
                return
            await asyncio.sleep(self._pause_seconds)
            await self._look(scan, context)

    async def close(self) -> None:
        scan, self._scan = self._scan, None
        if scan is not None:
            scan.files.close_all()

    async def _look(self, scan: "Scan", context: SourceContext) -> None:
        began = time.monotonic()
        changes = await self._location.run(scan.look, dict(context.positions))
        least = _DISK_POLL_SECONDS if isinstance(self._path, Path) else _STORE_POLL_SECONDS
        self._pause_seconds = max(least, min(60, _PAUSE_PER_LISTING * (time.monotonic() - began)))
        for name, position in changes.items():
            if position is None:
                context.forget_split(name)
            else:
                context.set_position(name, tuple(position))
        for name in scan.due:
            context.add_split(name)
        context.report_backlog({name: split.backlog for name, split in scan.due.items()})


def _require_names(columns: object) -> list[str]:
    names = list(columns) if isinstance(columns, list | tuple) else []
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise FlowError(f"ParquetSource's columns must be a list of different names, not {columns!r}")
    return names
