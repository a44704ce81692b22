"""An empty database of either kind, and small jobs that write to it."""

import sqlite3
from contextlib import asynccontextmanager, closing

import asyncpg
import pytest

from flowlet import Checkpoints, Flow, Job
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.sql import PostgresSink, SqliteSink
from tests.helpers import Scripted, until

ON_ONE_SERVER = pytest.mark.xdist_group("postgres")


class Postgres:
    def __init__(self, port, schema, sink_port=None):
        self.port, self.schema = port, schema
        self.address = self.dsn(port=sink_port)

    def dsn(self, user="admin", port=None):
        return f"postgresql://{user}@127.0.0.1:{port or self.port}/postgres?sslmode=disable&search_path={self.schema}"

    def sink(self, table="t", **options):
        return PostgresSink(self.address, table, **options)

    @asynccontextmanager
    async def connected(self):
        connection = await asyncpg.connect(self.dsn())
        try:
            yield connection
        finally:
            await connection.close()

    async def run(self, script):
        async with self.connected() as connection:
            await connection.execute(script)

    async def rows(self, query="SELECT * FROM t ORDER BY 1"):
        async with self.connected() as connection:
            return [tuple(row) for row in await connection.fetch(query)]

    @asynccontextmanager
    async def locked(self):
        async with self.connected() as connection, connection.transaction():
            await connection.execute("LOCK TABLE t")
            yield


class Sqlite:
    def __init__(self, path):
        self.address = path
        path.touch()

    def sink(self, table="t", **options):
        return SqliteSink(self.address, table, **options)

    def _connected(self):
        return closing(sqlite3.connect(self.address, timeout=60, isolation_level=None))

    async def run(self, script):
        with self._connected() as connection:
            connection.executescript(script)

    async def rows(self, query="SELECT * FROM t ORDER BY 1"):
        with self._connected() as connection:
            return connection.execute(query).fetchall()

    @asynccontextmanager
    async def locked(self):
        with self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


def writing(sink, state=None, source=None, **options):
    """A job, and the source to which the test adds records."""
    flow, source = Flow("writing"), source or Scripted()
    flow.source(source).sink(sink, name="out")
    return Job(flow, checkpoints=state and Checkpoints(state, interval=0.02), **options), source


async def write_all(sink, records, state=None, **options):
    job, _ = writing(sink, state, IterableSource(records), **options)
    async with job:
        await job.wait()


async def dead_letters(sink, records):
    """Writes the records, and returns the failures."""
    flow, failures = Flow("writing"), ListSink()
    flow.source(IterableSource(records)).sink(sink, on_error="dead_letter")
    flow.dead_letters.sink(failures)
    await flow.run()
    return failures.items


def published(job):
    return job.metrics().steps["out"].records_out


async def write_two_rows_and_lose_each_reply(job, source, relay):
    async with job:
        for number in (1, 2):
            relay.replies_to_lose = 1
            source.add({"n": number})
            await until(lambda number=number: published(job) == number)
            assert relay.replies_to_lose == 0
