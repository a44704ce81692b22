"""Events and their running totals into two tables, in a process that is killed at chosen points."""

import asyncio
import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

from flowlet import Checkpoints, Chunk, Flow, Source, agg
from flowlet.connectors.sql import PostgresSink, SqliteSink
from flowlet.connectors.sql.postgres_database import PostgresDatabase
from flowlet.connectors.sql.sink import SqlSink
from flowlet.connectors.sql.sqlite_database import SqliteDatabase
from tests.checkpoints.killing import say

KILL_POINTS = [
    "between checkpoint and commit",
    "in an open transaction",
    "while the database commits",
    "between commit and its confirmation",
    "during recovery",
    "at any time",
]
KEYS = 37


class Numbers(Source):
    """They go on until the file `enough` exists."""

    def __init__(self, folder):
        self._folder = folder

    async def read(self, context):
        position = context.positions.get("", 0)
        while not (self._folder / "enough").exists():
            yield Chunk(list(range(position, position + 50)), position := position + 50)
            await asyncio.sleep(0.002)
        say(position)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def patch(owner, name, nth, before=None, after=None, only=lambda *arguments: True):
    method, calls = getattr(owner, name), 0

    async def patched(self, *arguments, **options):
        nonlocal calls
        chosen = only(*arguments) and (calls := calls + 1) == nth
        if chosen and before:
            before()
        result = await method(self, *arguments, **options)
        if chosen and after:
            after()
        return result

    setattr(owner, name, patched)


def arm(point, chance, database):
    def die_within(seconds):
        return threading.Timer(chance.uniform(0, seconds), die).start

    nth, commits = chance.randint(1, 4), lambda sql, *_: sql == "COMMIT"
    points = [
        lambda: patch(SqlSink, "commit", nth, before=die),
        lambda: patch(database, "query", nth, before=die, only=commits),
        lambda: patch(database, "query", nth, before=die_within(0.001), only=commits),
        lambda: patch(SqlSink, "commit", nth, after=die),
        lambda: patch(SqlSink, "open", 1, before=die_within(0.02)),
        lambda: patch(SqlSink, "open", 2, after=die_within(0.1)),
    ]
    points[KILL_POINTS.index(point)]()


def work(address, folder, point=None, seed=None):
    sink, database = (PostgresSink, PostgresDatabase) if "://" in address else (SqliteSink, SqliteDatabase)
    if point is not None:
        arm(point, random.Random(seed), database)
    flow = Flow("killed")
    numbers = flow.source(Numbers(folder))
    numbers.sink(sink(address, "events", columns=["n"], refused_table="refused"), name="events")
    totals = numbers.key_by(lambda n: n % KEYS).aggregate(agg.Sum(lambda n: n), name="totals")
    totals.filter(lambda row: row.value % 3).changes().sink(sink(address, "totals", key="k"), name="mirror")
    asyncio.run(flow.run(checkpoints=Checkpoints(folder / "state", interval=0.02)))


def main(address, folder, seed, rounds):
    """One life for each point in each round, and one more. Each is forked, which saves its imports."""
    points = KILL_POINTS * int(rounds)
    for number, point in enumerate(random.Random(seed).sample(points, len(points))):
        arguments = address, Path(folder), point, f"{seed}.{number}"
        life = multiprocessing.get_context("fork").Process(target=work, args=arguments)
        life.start()
        life.join()
        if life.exitcode != -signal.SIGKILL:
            sys.exit(f"the worker that was to be killed {point} ended with status {life.exitcode}")
    say("survivor")
    work(address, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
