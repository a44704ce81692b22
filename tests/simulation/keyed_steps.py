"""Keyed state, process functions and tables."""

from collections import Counter

from flowlet import agg, windows

from .line import Line, grouped, mix, ms, total

REFERENCE = [(rank % 4, 0, rank + 1) for rank in range(10)]


def _stateful(recipe, fn, line, **qualities):
    def build(life, stream):
        return stream.key_by(0).stateful_map(fn, **life.layout())

    states, records = {}, []
    for record in line.records:
        states[record[0]], result = fn(states.get(record[0]), record)
        records.append(result)
    return Line(recipe, records, build, (line,), **qualities)


def number(random, line):
    """Counts up to a limit and deletes its state, so a deletion that is lost shows."""
    limit = random.choice([2, 3, 1000])

    def count(seen, record):
        seen = (seen or 0) + 1
        return (None if seen == limit else seen), (record[0], 0, seen)

    return _stateful(f"count to {limit}", count, line, ordered=True)


def digest(random, line):
    """Each result depends on the order of the records before it."""

    def fold(state, record):
        state = mix(state or 0, record[2])
        return (state if state % 4 else None), (record[0], record[1], state)

    return _stateful("digest", fold, line, timed=line.timed, ordered=True) if line.ordered else None


def pairs_off(random, line):
    """Emits nothing for one record and two for the next."""

    def pair(held, record):
        return (record[2], []) if held is None else (None, [(*record[:2], mix(held, record[2])), (*record[:2], held)])

    def build(life, stream):
        return stream.key_by(0).stateful_flat_map(pair, **life.layout())

    held, records = {}, []
    for record in line.records:
        held[record[0]], outputs = pair(held.get(record[0]), record)
        records += outputs
    return Line("stateful_flat_map", records, build, (line,), line.timed, ordered=True) if line.ordered else None


def distinct(random, line):
    """Nothing expires, and repeats are equal throughout, so it does not matter which comes first."""
    per_key, kinds = random.random() < 0.5, random.choice([2, 5])

    def coarse(record):
        return record[0], 0, record[2] % kinds + 1

    def build(life, stream):
        stream, options = stream.rebalance().map(coarse), {"within": 10**9, **life.layout()}
        return stream.key_by(0).distinct(2, **options) if per_key else stream.distinct(**options)

    return Line(f"distinct{' for each key' * per_key}", list(dict.fromkeys(map(coarse, line.records))), build, (line,))


def in_time_order(random, line):
    """Unless the line is ordered, ties may come either way. So then only the times go on."""
    if not line.timed:
        return None

    def shown(record):
        return record if line.ordered else (*record[:2], 1)

    def build(life, stream):
        return stream.key_by(0).in_time_order(**life.layout()).map(shown)

    records = sorted(map(shown, line.records), key=lambda record: record[1])
    return Line("in_time_order", records, build, (line,), timed=True, ordered=True)


class _Awaiting:
    """Makes a process function async, with a pause between its changes and its return."""

    def __init__(self, function, world):
        self._function, self._world = function, world

    async def _call(self, method, argument, ctx):
        await self._world.linger(0.001)
        method(argument, ctx)
        await self._world.linger(0.001)

    async def on_record(self, record, ctx):
        await self._call(self._function.on_record, record, ctx)

    async def on_timer(self, timer, ctx):
        await self._call(self._function.on_timer, timer, ctx)


class _AwaitingBoth(_Awaiting):
    async def on_other(self, record, ctx):
        await self._call(self._function.on_other, record, ctx)


def _processed(random, recipe, function, records, inputs, **qualities):
    awaiting = random.random() < 0.4

    def build(life, first, second=None):
        stream = first.key_by(0) if second is None else first.key_by(0).connect(second.key_by(0))
        if not awaiting:
            return stream.process(function, **life.layout())
        wrapped = (_Awaiting if second is None else _AwaitingBoth)(function, life.world)
        return stream.process(wrapped, concurrency=life.random.choice([1, 4]), **life.layout())

    return Line(f"{'async ' * awaiting}process: {recipe}", records, build, inputs, **qualities)


class _Sorter:
    """Digests each key's records in the order of their times."""

    def on_record(self, record, ctx):
        ctx.map("waiting").setdefault(record[1], []).append(record[2])
        ctx.set_timer(record[1] + 1)

    def on_timer(self, timer, ctx):
        state = ctx.value("digest")
        state.set(mix(state.get(0), sum(ctx.map("waiting").pop(timer.at_ms - 1))))
        ctx.emit((ctx.key, timer.at_ms, state.get()))


def sort(random, line):
    if not line.timed:
        return None
    digests, records = {}, []
    for (key, time), members in sorted(grouped(line.records, lambda record: record[:2]).items()):
        digests[key] = mix(digests.get(key, 0), total(members))
        records.append((key, time + 1, digests[key]))
    return _processed(random, "sort", _Sorter(), records, (line,), timed=True, ordered=True)


class _Balance:
    """Weighs two inputs against each other in each span of time, with a timer that moves."""

    def __init__(self, span):
        self._span = span

    def on_record(self, record, ctx, weight=1):
        tag = record[1] // self._span
        latest, balance = ctx.map("spans").get(tag, (0, 0))
        latest = max(latest, record[1])
        ctx.map("spans")[tag] = latest, balance + weight * record[2]
        ctx.set_timer(latest + self._span, tag=tag)

    def on_other(self, record, ctx):
        self.on_record(record, ctx, weight=3)

    def on_timer(self, timer, ctx):
        ctx.emit((ctx.key, timer.at_ms, ctx.map("spans").pop(timer.tag)[1]))


def balance(random, left, right):
    if not (left.timed and right.timed):
        return None
    span = random.choice([5, 30])
    weighted = left.records + [(key, time, 3 * value) for key, time, value in right.records]
    spans = grouped(weighted, lambda record: (record[0], record[1] // span))
    records = [(key, max(members)[1] + span, total(members)) for (key, _), members in spans.items()]
    return _processed(random, f"balance over {span}", _Balance(span), records, (left, right), timed=True)


class _Delay:
    """Queues records, and lets them out on the wall clock."""

    def on_record(self, record, ctx):
        ctx.list("queue").append(record)
        ctx.set_timer(after=ms(1 + record[2] % 20), time="processing", tag="flush")

    def on_timer(self, timer, ctx):
        queue = ctx.list("queue")
        while queue:
            ctx.emit(queue.popleft())


def delay(random, line):
    return _processed(random, "delay", _Delay(), line.records, (line,), ordered=line.ordered)


def _sums(life, stream):
    return stream.key_by(0).aggregate(agg.Sum(2), **life.layout())


def _totals(records):
    return {key: total(members) for key, members in grouped(records).items()}


def _growth(change):
    return change.key, 0, (change.new or 0) - (change.old or 0)


def final_sums(life, stream):
    """One record for each key at the end of the input, for steps whose results on the way depend on timing."""
    sums = stream.key_by(0).window(windows.Global()).aggregate(agg.Sum(2), **life.layout())
    return sums.map(lambda result: (result.key, 0, result.value)).filter(2)


def table(random, line):
    def build(life, stream):
        return _sums(life, stream).changes().map(_growth)

    records = [(key, 0, value) for key, _, value in line.records]
    return Line("table changes", records, build, (line,), ordered=line.ordered)


def regroup(random, line):
    def build(life, stream):
        groups = _sums(life, stream).group_by(lambda row: row.value % 5, **life.layout())
        return final_sums(life, groups.aggregate(agg.Sum("value"), **life.layout()).changes().map(_growth))

    sums = Counter()
    for value in _totals(line.records).values():
        sums[value % 5] += value
    return Line("table group_by", [(group, 0, value) for group, value in sums.items()], build, (line,))


def join_tables(random, left, right):
    def build(life, first, second):
        joined = _sums(life, first).join(_sums(life, second), **life.layout())
        return final_sums(life, joined.map_values(lambda pair: mix(*pair), **life.layout()).changes().map(_growth))

    others = _totals(right.records)
    records = [(key, 0, mix(value, others[key])) for key, value in _totals(left.records).items() if key in others]
    return Line("table join", records, build, (left, right))


def _preloaded(life):
    return life.flow.source(life.reference(), preload=True)


def _enriched(line):
    rows = _totals(REFERENCE)
    return [(key, time, mix(value, rows.get(key, 0))) for key, time, value in line.records]


def lookup(random, line):
    def build(life, stream):
        found = stream.key_by(0).lookup(_sums(life, _preloaded(life)), **life.layout())
        return found.map(lambda pair: (*pair[0][:2], mix(pair[0][2], pair[1] or 0)))

    return Line("lookup", _enriched(line), build, (line,), line.timed, line.ordered)


class _Rules:
    def on_broadcast(self, record, state):
        state[record[0]] = state.get(record[0], 0) + record[2]

    def on_record(self, record, ctx):
        ctx.emit((*record[:2], mix(record[2], ctx.broadcast.get(ctx.key, 0))))


def broadcast(random, line):
    def build(life, stream):
        return stream.key_by(0).connect(_preloaded(life).broadcast()).process(_Rules(), **life.layout())

    return Line("process: broadcast rules", _enriched(line), build, (line,), line.timed, line.ordered)
