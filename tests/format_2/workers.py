"""Two workers that were three, killed with packets of records and of partial results on their way.

Each key's records are in one split, and none is late, so no race can change the result.
"""

from math import inf
from pathlib import Path

from flowlet import Checkpoints, Chunk, EventTime, Flow, Source, TransactionalSink, agg, windows
from flowlet.cluster import Cluster
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from tests.helpers import until

from .parts import NARROW, die, lines_in, settle

# The others appear after the division, and so go by their names.
DEALT = ["north", "south", "west"]
SPLITS = [*DEALT, "east", "part-1", "part-2", "day 7 of 2024.log", "1234567890123456789", "zoë"]
EACH = 40
KEYS_OF_A_SPLIT = 3


def replace(path, text):
    (draft := path.with_suffix(".draft")).write_text(text)
    draft.replace(path)


class Control:
    """A number that the writer shares with its workers. Without the file there is no limit."""

    def __init__(self, folder, name):
        self.path = folder / name

    def get(self):
        return int(self.path.read_text()) if self.path.exists() else inf

    def set(self, number):
        replace(self.path, str(number))


class Shards(Source):
    divisible = True

    def __init__(self, allowed, splits):
        self.allowed, self.splits = allowed, splits

    async def open(self, context):
        self.own = list(filter(context.owns, self.splits))
        for split in self.own:
            context.add_split(split)

    async def read(self, context):
        for second in range(EACH + 1):
            await until(lambda second=second: second < self.allowed.get(), timeout=None)
            for split in self.own:
                if context.positions.get(split, 0) == second < EACH:
                    key = SPLITS.index(split) * KEYS_OF_A_SPLIT + second % KEYS_OF_A_SPLIT
                    yield Chunk([(key, second)], second + 1, split=split)


class Ledger(TransactionalSink):
    """For each name, a file of the last marker and then all lines. Its position is the number of those."""

    divisible = True

    def __init__(self, folder):
        self.folder = folder

    async def open(self, context):
        self.path = self.folder / f"{context.name.replace('/', ', ')}.ledger"
        marker, lines = self.read(self.path)
        context.check_marker(marker)
        assert (context.position is None) <= (not lines), "the position is lost"
        return 0

    @staticmethod
    def read(path):
        marker, *lines = path.read_text().splitlines() if path.exists() else [None]
        return marker, lines

    async def commit(self, transaction):
        marker, lines = self.read(self.path)
        if not transaction.is_published(marker):
            assert transaction.position == len(lines)
            lines += [line for batch in transaction.batches() for line in batch]
            replace(self.path, "".join(f"{line}\n" for line in [transaction.marker, *lines]))
        return transaction.position + sum(map(len, transaction.batches()))


def previous(last, record):
    return record[1], (*record, last)


def make(folder: Path, all_splits: bool = True):
    flow, shut_from = Flow("format 2"), Control(folder, "shut from")

    async def gate(pair):
        await until(lambda: pair[0] < shut_from.get(), timeout=None)
        return f"{pair[1]}"

    def publish(name, stream, second_of, sink):
        timed = stream.map(lambda record: (second_of(record), (name, record)), name=f"{name} timed")
        timed.map_async(gate, concurrency=1, name=f"{name} gate").sink(sink, name=f"{name} out")

    source = Shards(Control(folder, "allowed"), SPLITS if all_splits else DEALT)
    # The delay leaves room for the splits that appear later.
    records = flow.source(source, time=EventTime(1, unit="s", delay=6), name="shards")
    keyed = records.key_by(0, name="keyed")
    publish("previous", keyed.stateful_map(previous, name="previous", parallelism=2), lambda r: r[1], Ledger(folder))
    figures = agg.Fields(count=agg.Count(), sum=agg.Sum(1), mean=agg.Mean(1), most=agg.Max(1))
    for name, assigner in {"tumbling": windows.Tumbling(4), "sessions": windows.Session(2)}.items():
        results = keyed.window(assigner).aggregate(figures, name=name)
        plain = results.map(lambda r: (r.key, r.end_ms // 1000, *r.value.values()), name=f"{name} plain")
        # One sink is in every worker, and the other in the first.
        sink = Ledger(folder) if name == "sessions" else JsonLinesSink(folder / "out.jsonl")
        publish(name, plain, lambda result: result[1] + 6, sink)
    files = flow.source(JsonLinesSource(folder / "in"), name="files")
    files.map(lambda number: f"{('files', number)}", name="file lines").sink(Ledger(folder), name="files out")
    return flow


class Program:
    target = f"{__name__}:make"

    def __init__(self, folder):
        self.folder = folder
        self.allowed, self.shut_from = Control(folder, "allowed"), Control(folder, "shut from")

    def write_inputs(self):
        (self.folder / "in").mkdir()
        for number in range(4):
            (self.folder / f"in/{number}.jsonl").write_text(f"{number}\n")

    def cluster(self, workers, checkpoints, sizes=NARROW, **arguments):
        arguments["folder"] = self.folder
        return Cluster(self.target, workers, arguments=arguments, checkpoints=checkpoints, **sizes)

    def checkpoints(self, **options):
        return Checkpoints(self.folder / "state", interval=None, **options)

    async def pass_on(self, job, checkpoints=4):
        """Each checkpoint takes the records over one more exchange. The workers report once a second."""
        for _ in range(checkpoints):
            await settle(job, looks=60)
            await job.checkpoint()

    async def begin(self):
        self.write_inputs()
        self.allowed.set(4)
        async with self.cluster(3, self.checkpoints(cache_bytes=1), all_splits=False) as job:
            await self.pass_on(job, 1)
        async with self.cluster(2, self.checkpoints(cache_bytes=1), all_splits=False) as job:
            await self.pass_on(job, 1)

    async def queue_up(self, job):
        self.allowed.set(16)
        await self.pass_on(job, 3)
        self.shut_from.set(18)
        for allowed in (30, 34):
            self.allowed.set(allowed)
            await self.pass_on(job, 1)
        await self.pass_on(job, 1)

    async def leave(self):
        await self.begin()
        async with self.cluster(2, self.checkpoints()) as job:
            await self.queue_up(job)
            die()

    async def finish(self, workers, checkpoints, **options):
        for control in (self.allowed, self.shut_from):
            control.path.unlink(missing_ok=True)
        async with self.cluster(workers, checkpoints, options) as job:
            await job.wait()
        return self.result()

    async def resume(self, workers=2):
        return await self.finish(workers, Checkpoints(self.folder / "state", interval=0.05, must_exist=True))

    async def never_stop(self):
        """In one process."""
        self.write_inputs()
        await make(self.folder).run(checkpoints=Checkpoints(self.folder / "state"))
        return self.result()

    def result(self):
        lines = [line for path in self.folder.glob("*.ledger") for line in Ledger.read(path)[1]]
        return sorted([*lines, *lines_in(self.folder / "out.jsonl")])
