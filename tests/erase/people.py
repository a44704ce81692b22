"""A flow with every kind of step that keeps state by key. A record is `[person, milliseconds, secret]`."""

from functools import partial

from flowlet import TTL, EventTime, Flow, agg, triggers, windows
from flowlet.connectors.memory import ListSink

SECOND = 1000


class Everything:
    def on_record(self, record, ctx):
        _, time, secret = record
        value, items, entries = ctx.value("last"), ctx.list("all", ttl=TTL(500, time="event")), ctx.map("by secret")
        ctx.emit((value.get(), len(items), len(list(entries))))
        value.set(secret)
        items.append(secret)
        entries[secret] = time
        ctx.set_timer(time + 90 * SECOND, tag=secret)

    def on_timer(self, timer, ctx):
        ctx.emit((ctx.key, timer.tag, ctx.value("last").get()))


class Awaiting(Everything):
    async def on_record(self, record, ctx):
        super().on_record(record, ctx)


def _count(seen, record):
    return [*(seen or ()), record[2]], (record[0], len(seen or ()))


def _counts(seen, record):
    seen, output = _count(seen, record)
    return seen, [output] * (len(seen) % 3)


def _zone(person):
    return "Asia/Kathmandu" if person == "bystander" else "America/Havana"


def _secret(record):
    return record[2]


def streams(people):
    """By the name of the step."""
    secrets, others = agg.Collect(_secret), people.filter(lambda record: record[1] % 3 == 0)
    early = {"trigger": triggers.OnWatermark(early=triggers.Every(7)), "allowed_lateness": 20}
    made = {
        "map": lambda name: people.stateful_map(_count, name=name),
        "map with ttl": lambda name: people.stateful_map(_count, ttl=TTL(100, time="event"), name=name),
        "process": lambda name: people.process(Everything(), name=name),
        "async": lambda name: people.process(Awaiting(), name=name),
        "join": lambda name: people.join(others, windows.Tumbling(60), name=name),
        "session join": lambda name: people.join(others, windows.Session(3), name=name),
        "interval": lambda name: people.interval_join(others, lower=-5, upper=5, how="outer", name=name),
        "flat map": lambda name: people.stateful_flat_map(_counts, name=name),
        "distinct": lambda name: people.distinct(lambda record: record[2][-1], within=100, name=name),
        "sorted": lambda name: people.in_time_order(name=name),
        "asof": lambda name: people.asof_join(others, name=name),
        "recent asof": lambda name: people.asof_join(others, tolerance=100, name=name),
        "zoned join": lambda name: people.join(others, windows.Calendar("day", tz=_zone), name=name),
    }
    for kind, (assigner, options) in {
        "tumbling": (windows.Tumbling(60), {}),
        "sliding": (windows.Sliding(60, 10), {}),
        "session": (windows.Session(2), {}),
        "panes": (windows.Sliding(60, 20), early),
        "session panes": (windows.Session(4), early),
        "count": (windows.Count(10, 2), {}),
        "month": (windows.Calendar("month", tz="Europe/Berlin"), {}),
        "zoned": (windows.Calendar("day", tz=_zone), {}),
        "zoned panes": (windows.Calendar("day", tz=_zone), early),
        "global": (windows.Global(), {}),
    }.items():
        made[kind] = partial(people.window(assigner, **options).aggregate, secrets)
    return {name: make(name=name) for name, make in made.items()}


def tables(people):
    """Those that hold rows of their own come first."""
    latest = people.aggregate(agg.Last(_secret), name="latest")
    counts = people.aggregate(agg.Count(), name="counts")
    collect = agg.Collect(_secret)
    made = {
        "latest": latest,
        "counts": counts,
        "minutes": people.window(windows.Tumbling(10)).table(collect, name="minutes"),
        "kept": people.window(windows.Session(2), allowed_lateness=5).table(collect, keep=100, name="kept"),
        "both": latest.join(counts, how="outer", name="both"),
        "shouted": latest.map_values(str.upper, name="shouted"),
        "total": counts.group_by(lambda row: "all", name="to all").aggregate(agg.Sum("value"), name="total"),
    }
    people.lookup(latest, name="lookup").for_each(lambda pair: None)
    return made


def everything(source, parallelism=1, sink=lambda name: ListSink()):
    flow = Flow("people")
    records = flow.source(source, time=EventTime(1, unit="ms", delay=10), name="in")
    people = records.key_by(0, parallelism=parallelism)
    outputs, made = streams(people), tables(people)
    for name, stream in outputs.items():
        stream.sink(sink(name), name=f"{name} out")
    # It stores the deletion, with the row's last value.
    made["latest"].changes().aggregate(agg.Last(), name="audit")
    return flow, list(outputs), [*made, "audit"]
