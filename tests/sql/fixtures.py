"""One PostgreSQL for all the SQL tests, and a schema in it for each."""

from uuid import uuid4

import pytest

from tests.java import skip_unless_ci
from tests.sql import pooler as pgbouncer
from tests.sql.server import MISSING, Relay, Server, find_programs
from tests.sql.targets import ON_ONE_SERVER, Postgres, Sqlite


@pytest.fixture(scope="session")
def server():
    if not (programs := find_programs()):
        skip_unless_ci(MISSING)
    with Server(programs) as started:
        yield started


@pytest.fixture
async def postgres(server):
    target = Postgres(server.port, f"s{uuid4().hex}")
    await target.run(f"CREATE SCHEMA {target.schema}")
    return target


@pytest.fixture
async def relay(server):
    async with Relay(server.port).running() as running:
        yield running


@pytest.fixture
def pooler(server, tmp_path_factory):
    if not (program := pgbouncer.find_program()):
        skip_unless_ci(pgbouncer.MISSING)
    pooler = pgbouncer.Pooler(program, tmp_path_factory.mktemp("pgbouncer"), server.port)
    try:
        pooler.start()
        yield pooler
    finally:
        pooler.kill()


@pytest.fixture
def pooled(postgres, pooler):
    """Its sinks go through PgBouncer, and the test's own statements do not."""
    return Postgres(postgres.port, postgres.schema, pooler.port)


@pytest.fixture
def sqlite(tmp_path):
    return Sqlite(tmp_path / "a file?.db")


@pytest.fixture(
    params=[
        pytest.param("postgres", marks=ON_ONE_SERVER),
        pytest.param("pooled", marks=[ON_ONE_SERVER, pytest.mark.soak]),
        "sqlite",
    ]
)
def db(request):
    return request.getfixturevalue(request.param)
