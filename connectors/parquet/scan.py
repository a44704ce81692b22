"""One run's reading of a source's Parquet files."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import polars as pl

from flowlet import ConnectorError, connector_log

from ..files.division import files_in
from ..files.location import File, Location
from .reader import Incomplete, Reader
from .records import Records
from .splits import Begun, OpenFiles, Position, Split
from .table import Columns, Partitions, Table, partitions_of

_ABANDONED_SECONDS = 60


class Scan:
    """It owns the files that are due and those that are open. `look` and `take` block, and never overlap."""

    def __init__(self, location: Location, table: Table | Records, owns: Callable[[str], bool], follow: bool) -> None:
        self.due: dict[str, Split] = {}
        self.files = OpenFiles()
        self.table = table
        self._location = location
        self._owns = owns
        self._follow = follow
        # The version of each file that has no footer yet, and when it is time to say so.
        self._incomplete: dict[str, tuple[str, float]] = {}

    def look(self, positions: Mapping[str, Any]) -> dict[str, Position | None]:
        """Finds the files that are due. Returns the positions to change, with None for those to forget."""
        files = self._location.data_files()
        changes: dict[str, Position | None] = {}
        if not files and not positions and not self._follow:
            raise self._location.nothing_found()
        for name, file in files.items():
            # Also another worker's file, so that all take the same for the first.
            if not self.table.settled and self._is_whole(name, file):
                with closing(Reader(file)) as reader:
                    self._admit(reader, partitions_of(self._location.root, name))
            if not self._owns(name):
                continue
            position = Position(*positions.get(name, ()))
            if position.fingerprint is not None and position.version != file.version:
                Reader(file, position.fingerprint).close()
                position = changes[name] = position._replace(version=file.version)
            if not position.finished and self._is_whole(name, file):
                self.due[name] = Split(file, position, max(1, file.size))
        unlisted = set(filter(self._owns, files_in(positions).keys() - files.keys()))
        gone = self._location.gone(unlisted)
        for name in unlisted:
            if not (position := Position(*positions[name])).finished:
                raise ConnectorError(
                    f"{name} was read up to row {position.rows} and is no longer in {self._location.root}. "
                    "Put it back, or start over with drop_state for this source"
                )
            if self._follow and name in gone:
                changes[name] = None
        return changes

    def take(self, name: str, most: int) -> pl.DataFrame:
        """The next rows of a file. Its split moves past them."""
        split = self.due[name]
        begun = self.files.get(name) or self._begin(name, split)
        reader, done = begun.reader, split.position.rows
        frame = pl.DataFrame()
        if done < reader.rows:
            frame = self.table.complete(reader.take(most), begun.columns, begun.partitions)
        done, begun.owed = done + len(frame), begun.owed - len(frame)
        split.position = Position(done, done == reader.rows, reader.fingerprint, split.file.version)
        if split.position.finished:
            self.files.close(name)
        else:
            split.backlog = max(1, split.file.size * (reader.rows - done) // reader.rows)
        return frame

    def must_go_on(self, name: str) -> bool:
        return self.files.crowded and (begun := self.files.get(name)) is not None and begun.owed > 0

    def _begin(self, name: str, split: Split) -> Begun:
        reader, partitions = Reader(split.file, split.position.fingerprint), partitions_of(self._location.root, name)
        try:
            with reader.failing():
                columns = self._admit(reader, partitions)
                reader.start(split.position.rows, columns)
        except BaseException:
            reader.close()
            raise
        self.files.add(name, begun := Begun(reader, columns, partitions, reader.skipped))
        return begun

    def _admit(self, reader: Reader, partitions: Partitions) -> Columns:
        """An empty DataFrame is written without columns, and says nothing of the schema."""
        return self.table.admit(reader, partitions) if reader.rows or len(reader.schema) else {}

    def _is_whole(self, name: str, file: File) -> bool:
        """Without `follow`, one that is not fails when it is read."""
        if not self._follow:
            return True
        version, warn_at = self._incomplete.get(name, (None, 0.0))
        if version != file.version:
            with suppress(Incomplete):
                Reader(file).close()
                self._incomplete.pop(name, None)
                return True
            self._incomplete[name] = file.version, time.monotonic() + _ABANDONED_SECONDS
        elif time.monotonic() >= warn_at:
            connector_log.warning("%s is cut short or is not Parquet, and has ceased to grow. It is not read", file)
            self._incomplete[name] = file.version, float("inf")
        return False
