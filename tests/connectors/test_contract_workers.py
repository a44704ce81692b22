"""Divisible connectors, each with one fault that only several workers show."""

import asyncio

import pytest

from flowlet import Chunk, Source, TransactionalSink
from flowlet.testing import check_sink, check_source


class Shelves(Source):
    """A sound source over a list, of which each split has every third record."""

    divisible = True

    def __init__(self, log, bounded):
        self.log, self.bounded = log, bounded

    def own(self, context):
        return [split for split in "012" if context.owns(split)]

    def place(self, context, split):
        return context.positions.get(split, 0)

    def chunk(self, context, split, records, place):
        return Chunk(records, place, split=split)

    async def open(self, context):
        for split in self.own(context):
            context.add_split(split)

    async def read(self, context):
        while True:
            quiet = True
            for split in self.own(context):
                at = self.place(context, split)
                if records := self.log[int(split) :: 3][at : at + context.limit]:
                    quiet = False
                    yield self.chunk(context, split, records, at + len(records))
            if quiet and self.bounded:
                return
            await asyncio.sleep(0.001 * quiet)


class TakesAll(Shelves):
    def own(self, context):
        return list("012")


class AsksForAnotherName(Shelves):
    def own(self, context):
        return [split for split in super().own(context) if context.owns("0")]


class KeepsOnePosition(Shelves):
    def place(self, context, split):
        return context.positions.get("all", {}).get(split, 0)

    def chunk(self, context, split, records, place):
        context.set_position("all", {**context.positions.get("all", {}), split: place})
        return Chunk(records, split=split)


class NeedsASplit(Shelves):
    async def open(self, context):
        await super().open(context)
        self.first = self.own(context)[0]


async def check(kind, bounded=True):
    log = []
    await check_source(lambda: kind(log, bounded), add=log.extend, guarantee="exactly_once", bounded=bounded, timeout=3)


@pytest.mark.parametrize("bounded", [False, True])
async def test_a_sound_source_passes(bounded):
    await check(Shelves, bounded)


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (TakesAll, "a worker added the split '1', for which context.owns is false"),
        (AsksForAnotherName, r"read\(\) ended in all 3 workers, and \d+ records are missing"),
        (KeepsOnePosition, r"\d+ records are doubled"),
        (NeedsASplit, "one of 3 workers failed: IndexError"),
    ],
)
async def test_a_faulty_source_is_found(kind, problem):
    with pytest.raises(AssertionError, match=f"at 'several workers': {problem}"):
        await check(kind)


class Ledger(TransactionalSink):
    divisible = True

    def __init__(self, records, markers, one_marker):
        self.records, self.markers, self.one_marker = records, markers, one_marker

    async def open(self, context):
        self.name = "" if self.one_marker else context.name

    async def commit(self, transaction):
        if not transaction.is_published(self.markers.get(self.name)):
            self.records += [record for batch in transaction.batches() for record in batch]
            self.markers[self.name] = transaction.marker


async def test_each_worker_needs_a_marker_of_its_own():
    async def check_ledger(one_marker):
        records, markers = [], {}
        await check_sink(lambda: Ledger(records, markers, one_marker), read=lambda: records, guarantee="exactly_once")
        return markers

    assert list(await check_ledger(one_marker=False)) == ["contract/sink", "contract/sink#1"]
    with pytest.raises(AssertionError, match="at 'two workers'"):
        await check_ledger(one_marker=True)
