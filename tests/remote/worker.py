"""An inbox and Kafka -> keyed state -> PostgreSQL and Kafka, in a process that signals itself at a chosen point."""

import asyncio
import json
import os
import random
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from zlib import crc32

from flowlet import Checkpoints, Flow, FlowletError, Job, Restart
from flowlet.checkpoint.budget import Budget
from flowlet.connectors.app import Inbox, InboxClosed
from flowlet.connectors.sql import PostgresSink, postgres_database
from flowlet.connectors.sql.publisher import Publisher
from flowlet.remote import backlog, layout, start, store
from flowlet.remote.bucket import Bucket
from flowlet.state import eviction
from tests.checkpoints.killing import say
from tests.sql.worker import patch

KEYS = 300
TABLE = "CREATE TABLE t (key int, place int, id text, digest bigint)"
AT_THE_START = ["claim", "download", "first upload"]
AT_WORK = ["upload", "upload of a part", "base", "collection", "eviction", "PostgreSQL's transaction", "any time"]
IN_KAFKA = ["Kafka's transaction", "Kafka's commit"]


def first_row(name):
    return {"key": crc32(name.encode()) % KEYS, "place": 1, "id": name, "digest": crc32(name.encode())}


def next_row(last, row):
    """The digest depends on each record of the key so far, and on their order."""
    return row | {"place": last["place"] + 1, "digest": crc32(row["id"].encode(), last["digest"])}


def shrink_the_limits():
    """Bases, parts, collections and evictions then happen all the time, and a frozen transaction ends soon."""
    store._LEAST_OUTDATED_BYTES = 8 * store._SEGMENT_WEIGHT
    layout.PART_BYTES, backlog._FRAME_BYTES = 32 << 10, 4 << 10
    eviction.MOST_ENTRIES = 20
    postgres_database._FROZEN_SECONDS = 3


def arm(point, chance, number):
    """The signal comes at a random moment of a call, and at the latest before that call returns."""

    lock = threading.Lock()

    @cache
    def once():
        os.kill(os.getpid(), number)

    def strike():
        with lock:
            once()

    def within(owner, name, nth, seconds, only=lambda *_: True, after=strike):
        def begin():
            say(f"amid {point}")
            threading.Timer(chance.uniform(0, seconds), strike).start()

        patch(owner, name, nth, before=begin, after=after, only=only)

    nth = chance.randint(1, 3)
    points = {
        "claim": lambda: within(start, "claim", 1, 0.03),
        "download": lambda: within(start, "download", 1, 0.05),
        "first upload": lambda: within(start, "attach", 1, 0.01),
        "upload": lambda: within(store.RemoteStore, "_append", 3 * nth, 0.015),
        "upload of a part": lambda: within(Bucket, "create", nth, 0.01, lambda key, _: key.startswith(layout.PARTS)),
        "base": lambda: within(store.RemoteStore, "_put_base", nth, 0.05),
        "collection": lambda: within(Bucket, "delete", nth, 0.02, only=bool),
        "eviction": lambda: within(Budget, "_evict_some", nth, 0.005),
        "PostgreSQL's transaction": lambda: within(Publisher, "_apply", nth + 1, 0.003),
        "any time": lambda: within(Inbox, "send", 50, 0.5, after=None),
    }
    if point in IN_KAFKA:
        from flowlet.connectors.kafka.producer import Producer

        within(Producer, "send" if point == "Kafka's transaction" else "end_transaction", nth + 1, 0.005)
    else:
        points[point]()


def make_flow(inbox, dsn, kafka):
    flow = Flow("remote")
    names = flow.source(inbox, name="inbox")
    if kafka:
        from flowlet.connectors.kafka import KafkaSink, KafkaSource  # They are slow to import.

        address, origin, target = kafka
        names = names.union(flow.source(KafkaSource(address, origin), name="topic"), name="both")
    heavy = names.map(lambda name: first_row(name) | {"ballast": os.urandom(1000)})
    table = heavy.key_by("key").reduce(next_row, name="state")
    rows = table.changes().map(lambda change: {k: v for k, v in change.new.items() if k != "ballast"})
    rows.sink(PostgresSink(dsn, "t"), name="postgres")
    if kafka:
        rows.sink(KafkaSink(address, target, key="key"), name="kafka")
    return flow


async def keep_sending(inbox, names):
    for name in names:
        say(f"begun {name}")
        try:
            await inbox.send(name)
            say(f"confirmed {name}")
        except InboxClosed:
            await asyncio.sleep(0.05)


async def work(directory, remote, dsn, kafka, senders=20, restarts=False):
    """Until SIGTERM."""
    inbox, names = Inbox(), (f"{directory.name}.{number}" for number in count())
    checkpoints = Checkpoints(directory, remote=remote, interval=0.05, cache_bytes=50_000)
    restart = Restart(100, backoff=0.01) if restarts else None
    async with Job(make_flow(inbox, dsn, kafka), checkpoints=checkpoints, restart=restart, batch_size=100) as job:
        tasks = [asyncio.create_task(keep_sending(inbox, names)) for _ in range(senders)]
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        with suppress(asyncio.CancelledError):
            await job.wait()
        asyncio.current_task().uncancel()
        for task in tasks:
            task.cancel()


def main(directory, point=None, strike=signal.SIGKILL, **settings):
    shrink_the_limits()
    if point is not None:
        arm(point, random.Random(directory.name), strike)
    # Unlike a pipe, a file is never full, and shows at once all that was said before a freeze.
    with directory.with_suffix(".said").open("a") as sys.stdout:
        try:
            asyncio.run(work(directory, **settings))
        except FlowletError as error:
            say(f"failed {type(error).__name__}: {error}")
            sys.exit(1)
        finally:
            sys.stdout = sys.__stdout__


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
