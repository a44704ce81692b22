"""Steps without keyed state. Each takes chance and its inputs, and returns a Line."""

from itertools import filterfalse

from flowlet import Retry

from .line import Line, mix


def _changed(record):
    return record[0], record[1], mix(record[2], 7)


def _copies(record):
    return [(record[0], record[1], mix(record[2], copy)) for copy in range(record[2] % 3)]


def _kept(record):
    return record[2] % 4


_TRANSFORMS = {
    "map": (_changed, lambda record: [_changed(record)]),
    "map_batch": (lambda records: list(map(_changed, records)), lambda record: [_changed(record)]),
    "filter": (_kept, lambda record: [record] if _kept(record) else []),
    "flat_map": (_copies, _copies),
}


def _routing(random):
    """Its name, and whether it keeps one key's records in order."""
    name = random.choice(["key_by", "key_by", "partition_by", "forward", "rebalance", "shuffle", "rescale"])
    return name, name.endswith("_by")


def _routed(stream, routing):
    return stream if routing == "forward" else getattr(stream, routing)(*[0] * routing.endswith("_by"))


def transform(random, line):
    kind, (routing, keeps_order) = random.choice(list(_TRANSFORMS)), _routing(random)
    fn, model = _TRANSFORMS[kind]

    def build(life, stream):
        return getattr(_routed(stream, routing), kind)(fn, **life.layout())

    records = [result for record in line.records for result in model(record)]
    return Line(f"{routing}, {kind}", records, build, (line,), line.timed, line.ordered and keeps_order)


def rekey(random, line):
    keys = random.choice([1, 3, 20])

    def rekeyed(record):
        return record[2] % keys, record[1], record[2]

    def build(life, stream):
        return stream.rebalance().map(rekeyed, **life.layout())

    return Line(f"{keys} new keys", list(map(rekeyed, line.records)), build, (line,), line.timed)


def union(random, left, right):
    def build(life, first, second):
        return first.union(second, **life.layout())

    return Line("union", left.records + right.records, build, (left, right), left.timed and right.timed)


def diamond(random, line):
    def build(life, stream):
        branches = stream.split(lambda record: record[2] % 2, [0, 1])
        return branches[0].union(branches[1].shuffle().map(_changed, **life.layout()), **life.layout())

    records = [_changed(record) if record[2] % 2 else record for record in line.records]
    return Line("split and union", records, build, (line,), line.timed)


def map_async(random, line):
    (routing, keeps_order), ordered = _routing(random), random.random() < 0.5
    per_key = random.choice([None, 3]) if routing == "key_by" else None

    def build(life, stream):
        async def call(record):
            await life.world.linger(0.002)
            life.world.maybe_fail("call", "calling")
            return _changed(record)

        options = {"concurrency": life.random.choice([3, 4, 16]), "retry": Retry(50, backoff=0.001), **life.layout()}
        return _routed(stream, routing).map_async(call, ordered=ordered, per_key=per_key, **options)

    in_order = line.ordered and keeps_order and (ordered or routing == "key_by")
    recipe = f"{routing}, map_async(ordered={ordered}, per_key={per_key})"
    return Line(recipe, list(map(_changed, line.records)), build, (line,), line.timed, in_order)


def dead_letters(random, line):
    def picky(record):
        if not _kept(record):
            raise ValueError("refused")
        return record

    def build(life, stream):
        return stream.key_by(0).map(picky, on_error="dead_letter", **life.layout())

    kept, failed = list(filter(_kept, line.records)), list(filterfalse(_kept, line.records))
    return Line("map that fails", kept, build, (line,), line.timed, line.ordered, failed)
