"""A source of frames, and what the tests of frames compare."""

import asyncio
import math

import polars as pl

from flowlet import Chunk, Flow, Source
from flowlet.connectors.memory import ListSink


class Pieces(Source):
    """Gives a table in pieces of these sizes, in turn. Those for which `as_rows` is true come as dicts."""

    def __init__(self, table, sizes=(1000,), as_rows=None):
        self.table, self.sizes, self.as_rows = pl.DataFrame(table), sizes, as_rows
        self.uses_frames = as_rows is not True
        self.asked = None

    async def read(self, context):
        self.asked = context.columns
        names = [name for name in self.table.columns if self.asked is None or name in self.asked]
        table = self.table.select(names or self.table.columns[0])
        number, start = context.positions.get("", (0, 0))
        while start < len(table):
            piece = table.slice(start, self.sizes[number % len(self.sizes)])
            number, start = position = number + 1, start + len(piece)
            if self.as_rows is True or (self.as_rows and self.as_rows(number)):
                yield Chunk(piece.to_dicts(), position)
            else:
                yield Chunk([], position, frame=piece)
            await asyncio.sleep(0)


async def output(source, build, **options):
    flow = Flow("test")
    build(flow.source(source, **options)).sink(sink := ListSink())
    await flow.run()
    return sink.items


def exactly(value):
    """Text that tells 1 from 1.0, and in which NaN equals itself. The tests' floats add up without rounding."""
    if isinstance(value, float):
        return "nan" if math.isnan(value) else repr(value + 0.0)
    if isinstance(value, dict):
        return repr({name: exactly(each) for name, each in value.items()})
    return repr([exactly(each) for each in value]) if isinstance(value, tuple | list) else repr(value)
