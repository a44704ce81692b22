"""The seeded input, and what DuckDB makes of it."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random

from pydantic import BaseModel

CUSTOMERS = 1000
METERS = ("tokens", "gigabytes", "seconds", "calls")
REPEATED = 0.02
_START = datetime(2026, 1, 1, 0, 50, tzinfo=UTC)


class Event(BaseModel):
    id: str
    customer: str
    meter: str
    amount: Decimal
    at: datetime


def events(count):
    """A hundred for each second of event time, of skewed customers. One in fifty repeats a recent one."""
    random, made = Random(1), []
    for number in range(count):
        if made and random.random() < REPEATED:
            made.append(random.choice(made[-500:]))
        else:
            customer, amount = f"c{int(CUSTOMERS * random.random() ** 2)}", Decimal(random.randrange(1, 10**6)) / 100
            fields = {"id": f"{random.getrandbits(128):032x}", "customer": customer, "meter": random.choice(METERS)}
            made.append(Event(**fields, amount=amount, at=_START + timedelta(milliseconds=10 * number)))
    return made


def expected(sent):
    """Each table's rows, as `plain` has them."""
    import duckdb
    import pyarrow

    rows = [event.model_dump() | {"at": round(event.at.timestamp() * 1000)} for event in sent]
    database = duckdb.connect()
    database.register("sent", pyarrow.Table.from_pylist(rows))
    database.execute("create table events as select distinct * from sent")
    queries = {
        "totals": "select customer, count(*), sum(amount) from events group by 1",
        "meters": "select customer, meter, sum(amount) from events group by 1, 2",
        "last": 'select customer, arg_max(id, "at") from events group by 1',
        "hours": 'select customer, "at" // 3600000 * 3600000, sum(amount) from events group by 1, 2',
        "top": "select customer, sum(amount) from events group by 1 order by 2 desc limit 10",
    }
    return plain({name: database.execute(query).fetchall() for name, query in queries.items()})


def plain(tables):
    def cell(value):
        return f"{value:.2f}" if isinstance(value, Decimal) else value

    return {name: sorted([*map(cell, row)] for row in rows) for name, rows in tables.items()}
