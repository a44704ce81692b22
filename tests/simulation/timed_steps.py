"""Windows and joins."""

from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

from flowlet import agg, triggers, windows

from .keyed_steps import final_sums
from .line import Line, grouped, mix, ms, total


def _slices(size, every, records):
    """`{(key, end): records}`"""
    found = {}
    for record in records:
        for end in range(record[1] // every * every + size, record[1], -every):
            found.setdefault((record[0], end), []).append(record)
    return found


def _sessions(gap, records):
    found = {}
    for key, members in grouped(sorted(records)).items():
        session = []
        for record, following in zip(members, [*members[1:], None]):
            session.append(record)
            if following is None or following[1] - record[1] >= gap:
                found[key, record[1] + gap], session = session, []
    return found


def _periods(unit, zone_of, records):
    found, epoch = {}, datetime(1970, 1, 1, tzinfo=UTC)
    for record in records:
        day = (epoch + ms(record[1])).astimezone(zone_of(record[0])).replace(hour=0, minute=0, second=0, microsecond=0)
        end = day + timedelta(1) if unit == "day" else (day.replace(day=1) + timedelta(31)).replace(day=1)
        found.setdefault((record[0], (end - epoch) // ms(1)), []).append(record)
    return found


def _any_calendar(random, keyed):
    """The records span a moment of 1970, so its zones are those in which the year begins among them."""
    unit, first, spread = random.choice(["day", "month"]), random.randint(1005, 1040), random.choice([0, 9 * keyed])

    def zone_of(key):
        return timezone(-ms(first + key % 4 * spread))

    assigner = windows.Calendar(unit, zone_of if spread else zone_of(0))
    return f"Calendar({unit}, from {first} + {spread} a key)", assigner, partial(_periods, unit, zone_of)


def any_assigner(random, keyed=True):
    """Its recipe, the engine's assigner and the model's."""
    size = random.choice([4, 15, 60])
    every = random.choice([size // 2, size // 4 + 1])
    return random.choice(
        [
            (f"Tumbling({size})", windows.Tumbling(ms(size)), partial(_slices, size, size)),
            (f"Sliding({size}, {every})", windows.Sliding(ms(size), ms(every)), partial(_slices, size, every)),
            (f"Session({size})", windows.Session(ms(size)), partial(_sessions, size)),
            _any_calendar(random, keyed),
        ]
    )


_AGGREGATORS = {
    "Sum": (agg.Sum(2), lambda value: value, sum),
    "Max": (agg.Max(2), lambda value: value, max),
    "Collect": (agg.Collect(2), lambda values: mix(*sorted(values)), lambda values: mix(*sorted(values))),
}


def as_record(result):
    return result.key, result.end_ms - 1, result.value


def window(random, line):
    if not line.timed:
        return None
    (recipe, assigner, assign), name = any_assigner(random), random.choice(list(_AGGREGATORS))
    aggregator, finish, model = _AGGREGATORS[name]
    lateness = random.choice([0, 0, 10])
    options = {"allowed_lateness": ms(lateness)}

    def build(life, stream):
        results = stream.key_by(0).window(assigner, **options).aggregate(aggregator, **life.layout())
        return results.map(lambda result: (result.key, result.end_ms - 1, finish(result.value)))

    records = [(key, end - 1, model([r[2] for r in members])) for (key, end), members in assign(line.records).items()]
    return Line(f"{recipe}, {name}, lateness {lateness}", records, build, (line,), timed=True)


def early_panes(random, line):
    """Panes depend on timing, but a second window adds them up to what does not."""
    if not line.timed:
        return None
    size = random.choice([15, 60])
    recipe, early = random.choice(
        [
            ("2 records", triggers.Count(2)),
            ("3 ms on the clock", triggers.Every(ms(3))),
            ("7 ms", triggers.Every(ms(7), time="event")),
        ]
    )

    def build(life, stream):
        for options in ({"trigger": triggers.OnWatermark(early=early), "accumulation": "discarding"}, {}):
            windowed = stream.key_by(0).window(windows.Tumbling(ms(size)), **options)
            stream = windowed.aggregate(agg.Sum(2), **life.layout()).map(as_record)
        return stream

    records = [(key, end - 1, total(members)) for (key, end), members in _slices(size, size, line.records).items()]
    return Line(f"Tumbling({size}), early after {recipe}", records, build, (line,), timed=True)


def untimed_window(random, line):
    recipe, assigner, time = random.choice(
        [
            ("Count(3)", windows.Count(3), "event"),
            ("Tumbling(5) on the clock", windows.Tumbling(ms(5)), "processing"),
            ("Session(3) on the clock", windows.Session(ms(3)), "processing"),
        ]
    )

    def build(life, stream):
        results = stream.key_by(0).window(assigner, time=time).aggregate(agg.Sum(2), **life.layout())
        return final_sums(life, results.map(lambda result: (result.key, 0, result.value)))

    return Line(recipe, [(key, 0, total(members)) for key, members in grouped(line.records).items()], build, (line,))


def _paired(left, right):
    present = [record for record in (left, right) if record]
    return present[0][0], max(record[1] for record in present), mix(*(r[2] if r else 0 for r in (left, right)))


def interval_join(random, left, right):
    if not (left.timed and right.timed):
        return None
    lower, how = random.randint(-10, 5), random.choice(["inner", "left", "right", "outer"])
    upper = lower + random.choice([0, 5, 20])

    def build(life, first, second):
        options = {"lower": ms(lower), "upper": ms(upper), "how": how, **life.layout()}
        return first.key_by(0).interval_join(second.key_by(0), **options).map(lambda pair: _paired(*pair))

    others = grouped(right.records)
    pairs = [(a, b) for a in left.records for b in others[a[0]] if lower <= b[1] - a[1] <= upper]
    lefts, rights = {a for a, _ in pairs}, {b for _, b in pairs}
    pairs += [(a, None) for a in left.records if a not in lefts and how in ("left", "outer")]
    pairs += [(None, b) for b in right.records if b not in rights and how in ("right", "outer")]
    records = [_paired(*pair) for pair in pairs]
    return Line(f"interval_join({lower}, {upper}, {how})", records, build, (left, right), timed=True)


def asof_join(random, left, right):
    """Which of the versions of one time wins depends on their order, so only the time of such a one is shown."""
    if not (left.timed and right.timed):
        return None
    tolerance, others = random.choice([None, None, 0, 8, 30]), grouped(right.records)
    ties = Counter(record[:2] for record in right.records)

    def shown(record, version):
        found = () if version is None else (version[1], version[2] if ties[version[:2]] == 1 else 0)
        return record[0], record[1], mix(record[2], *found)

    def build(life, first, second):
        pairs = first.key_by(0).asof_join(second.key_by(0), tolerance and ms(tolerance), **life.layout())
        return pairs.map(lambda pair: shown(*pair))

    def version_for(key, time, _):
        return max(
            (b for b in others[key] if b[1] <= time and (tolerance is None or time - b[1] <= tolerance)), default=None
        )

    records = [shown(record, version_for(*record)) for record in left.records]
    return Line(f"asof_join({tolerance})", records, build, (left, right), timed=True)


def window_join(random, left, right):
    if not (left.timed and right.timed):
        return None
    recipe, assigner, assign = any_assigner(random)

    def build(life, first, second):
        return first.key_by(0).join(second.key_by(0), assigner, **life.layout()).map(lambda pair: _paired(*pair))

    marked = [(*record, side) for side, line in enumerate((left, right)) for record in line.records]
    records = []
    for members in assign(marked).values():
        sides = grouped(members, lambda record: record[3])
        records += [_paired(a, b) for a in sides[0] for b in sides[1]]
    return Line(f"join in {recipe}", records, build, (left, right))
