"""Both sinks keep the contract that all connectors share."""

import pytest

from flowlet.testing import check_sink
from tests.sql.targets import Postgres

VARIANTS = [{"key": "n"}, {"guarantee": "at_least_once"}]


@pytest.mark.parametrize("options", [{}, *(pytest.param(each, marks=pytest.mark.soak) for each in VARIANTS)], ids=str)
async def test_the_sink_keeps_the_contract(db, options):
    arrival = "arrival serial" if isinstance(db, Postgres) else "arrival INTEGER PRIMARY KEY"
    await db.run(f"CREATE TABLE t ({arrival}, n int {'UNIQUE' if 'key' in options else ''})")

    async def read():
        return [{"n": n} for (n,) in await db.rows("SELECT n FROM t ORDER BY arrival")]

    await check_sink(
        lambda: db.sink(**options),
        read=read,
        record=lambda n: {"n": n},
        guarantee=options.get("guarantee", "exactly_once"),
        broken=lambda: db.sink("absent"),
        stall=db.locked,
    )
