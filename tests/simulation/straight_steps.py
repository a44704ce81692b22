"""Steps right behind one split, where late records and watermarks are repeatable and a model can know them."""

from zlib import crc32

from flowlet import TTL, agg
from flowlet.core.times import START_OF_TIME
from tests.windows.model import Case, Model, Rule
from tests.windows.test_model import window_of

from .line import Line, mix, ms


def _shown(key, *fields):
    return key, 0, crc32(repr(fields).encode()) + 1


def _case(random, delay):
    kind = random.choice(["tumbling", "sliding", "session", "count"])
    size, second = (random.randint(1, 4), random.randint(1, 4)) if kind == "count" else (random.randint(5, 30), 7)
    if random.random() < 0.4:
        return Case(kind, size, second, delay=delay)
    early, late = (random.choice([None, Rule("count", 1), Rule("count", 2), Rule("event", 6)]) for _ in range(2))
    return Case(
        kind,
        size,
        second,
        early=early,
        late=late,
        lateness=0 if kind == "count" else random.choice([0, 4, 20]),
        accumulation=random.choice(["accumulating", "discarding", "retracting"]),
        delay=delay,
    )


def late_window(random, line, delay):
    case = _case(random, delay)
    model = Model(case, lambda records: [record[2] for record in records])
    for record in line.records:
        model.send(record)
    model.end()

    def shown(result):
        bounds = (result.start_ms, result.end_ms) if case.in_time else None
        return _shown(result.key, bounds, result.value, result.timing, result.retracted)

    def build(life, stream):
        assigner, options = window_of(case)
        windowed = stream.key_by(0).window(assigner, **options)
        return windowed.aggregate(agg.Collect(2), **life.layout()).map(shown).union(windowed.late)

    return Line(str(case), [_shown(*row) for row in model.out] + model.late, build, (line,))


def _with_watermarks(line, delay):
    watermark = START_OF_TIME
    for record in line.records:
        yield record, watermark
        watermark = max(watermark, record[1] - delay)


class _Witness:
    def on_record(self, record, ctx):
        ctx.emit((ctx.key, 0, mix(record[2], ctx.watermark_ms)))


def witness(random, line, delay):
    def build(life, stream):
        return stream.key_by(0).process(_Witness(), **life.layout())

    records = [(key, 0, mix(value, watermark)) for (key, _, value), watermark in _with_watermarks(line, delay)]
    return Line("process: each record's watermark", records, build, (line,), ordered=True)


def expiring(random, line, delay):
    ttl = random.choice([3, 15])

    def count(seen, record):
        return (seen or 0) + 1, (record[0], 0, mix(seen or 0, record[2]))

    def build(life, stream):
        return stream.key_by(0).stateful_map(count, ttl=TTL(ms(ttl), time="event"), **life.layout())

    states, records = {}, []
    for record, watermark in _with_watermarks(line, delay):
        seen, deadline = states.get(record[0], (None, START_OF_TIME))
        seen, result = count(seen if watermark < deadline else None, record)
        states[record[0]] = seen, max(deadline, max(record[1], watermark) + ttl)
        records.append(result)
    return Line(f"count with a TTL of {ttl}", records, build, (line,), ordered=True)


def late_distinct(random, line, delay):
    within, per_key = random.choice([2, 8, 30]), random.random() < 0.5

    def value(record):
        return record[2] % 2 if per_key else {"key": record[0]}

    def build(life, stream):
        return (stream.key_by(0) if per_key else stream).distinct(value, within=ms(within), **life.layout())

    passed, records = {}, []
    for record, watermark in _with_watermarks(line, delay):
        time, times = max(record[1], watermark), passed.setdefault((record[0], repr(value(record))), [])
        if all(abs(time - other) >= within for other in times):
            times.append(time)
            records.append(record)
    return Line(f"distinct within {within}{' for each key' * per_key}", records, build, (line,), ordered=True)


def late_in_order(random, line, delay):
    """Numbers each key's sorted records, so that their order shows beside the late ones."""

    def number(seen, record):
        return (seen or 0) + 1, (*record[:2], mix(seen or 0, record[2]))

    def build(life, stream):
        ordered = stream.key_by(0).in_time_order(**life.layout())
        return ordered.stateful_map(number, **life.layout()).union(ordered.late)

    on_time, records, seen = [], [], {}
    for record, watermark in _with_watermarks(line, delay):
        (records if record[1] < watermark else on_time).append(record)
    for record in sorted(on_time, key=lambda record: record[1]):
        seen[record[0]], result = number(seen.get(record[0]), record)
        records.append(result)
    return Line("in_time_order with late records", records, build, (line,))


def awaited(line):
    """An ordered async step keeps the line straight."""

    def build(life, stream):
        async def call(record):
            await life.world.linger(0.002)
            return record

        return stream.map_async(call, concurrency=life.random.choice([1, 4]))

    return Line("map_async", line.records, build, (line,), ordered=True)
