"""Writes with ParquetSink, and reads as its users do."""

from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import obstore.store
import polars as pl

from flowlet import Chunk, Flow, Job
from flowlet.connectors.memory import ListSink
from flowlet.connectors.parquet import ParquetSink
from tests.helpers import Scripted

# DuckDB must not fetch an extension.
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class Batches(Scripted):
    uses_frames = True

    def __init__(self, *batches, ended=True):
        super().__init__(*(Chunk(each) if isinstance(each, list) else Chunk([], frame=each) for each in batches))
        self.ended = ended


def flow_of(source, sink, **options):
    flow = Flow("lake")
    flow.source(source, name="in").sink(sink, name="out", **options)
    return flow


async def write(path, *batches, checkpoints=None, **options):
    """Gives the messages of the records that were refused."""
    flow, refused = flow_of(Batches(*batches), ParquetSink(path, **options), on_error="dead_letter"), ListSink()
    flow.dead_letters.sink(refused, name="refused")
    async with Job(flow, checkpoints=checkpoints) as job:
        await job.wait()
    return [failure.error.message for failure in refused.items]


def files(path):
    return sorted(Path(path).rglob("*.parquet"))


def query(path, sql):
    """`rows` is the table. An object store's files are fetched first, since DuckDB would need an extension."""
    with TemporaryDirectory() as copy:
        if "://" in str(path):
            store, path = obstore.store.from_url(path), copy
            for key in (each["path"] for each in store.list().collect() if each["path"].endswith(".parquet")):
                Path(copy, key).parent.mkdir(parents=True, exist_ok=True)
                Path(copy, key).write_bytes(store.get(key).bytes())
        if not files(path):
            return []
        with duckdb.connect(config=_OFFLINE) as db:
            return db.sql(f"WITH rows AS (FROM '{path}/**/*.parquet') {sql}").fetchall()


def numbers(path):
    return [n for (n,) in query(path, "SELECT n FROM rows ORDER BY n")]


def table(path):
    """What Polars reads, sorted by `n`, once DuckDB has read the same."""
    rows = pl.read_parquet(path).sort("n")
    assert query(path, f"SELECT {', '.join(rows.columns)} FROM rows ORDER BY n") == rows.rows()
    return rows.to_dicts()
