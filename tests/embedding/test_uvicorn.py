"""The clicks example, and others, in a real server process."""

import asyncio
import os
import random
import signal
from collections import Counter
from itertools import count

import httpx
import orjson
import pytest

from tests.embedding.server import needs_clicks, serving
from tests.embedding.shop import Shop
from tests.helpers import until

CLIENTS = 30


async def events(client, path):
    async with client.stream("GET", path) as response:
        async for line in response.aiter_lines():
            if line.startswith("data:"):
                yield orjson.loads(line.removeprefix("data:"))


async def first(stream, condition):
    return await anext(event async for event in stream if condition(event))


def client_of(server):
    return httpx.AsyncClient(base_url=server.url, timeout=30, trust_env=False)


@needs_clicks
@pytest.mark.parametrize("kills", [2, pytest.param(40, marks=pytest.mark.soak)])
async def test_every_acknowledged_click_is_counted_once_after_sigkill(tmp_path, kills):
    chance, numbers, acknowledged, unanswered = random.Random(kills), count(), Counter(), Counter()

    async def click_until_killed(client):
        while True:
            # Most pages are clicked once, so that a lost click and a doubled one cannot cancel out.
            page = f"/hot/{chance.randrange(12)}" if chance.random() < 0.3 else f"/{next(numbers)}"
            try:
                response = await client.post("/clicks", json={"page": page})
            except httpx.TransportError:
                unanswered[page] += 1
                return
            assert response.status_code in (204, 429)
            acknowledged[page] += response.status_code == 204

    for life in range(kills):
        with serving(tmp_path, "--loop", ["asyncio", "uvloop"][life % 2]) as server:
            async with client_of(server) as client, asyncio.TaskGroup() as clients:
                for _ in range(CLIENTS):
                    clients.create_task(click_until_killed(client))
                enough = acknowledged.total() + chance.randrange(100, 200)
                await until(lambda: acknowledged.total() >= enough)  # noqa: B023 (awaited at once)
                server.process.kill()

    with serving(tmp_path) as server:
        async with client_of(server) as client:
            # Clicks that were stored in flight are ahead of this one.
            await client.post("/clicks", json={"page": "/last"})
            acknowledged["/last"] += 1
            await first(events(client, "/live/counts"), lambda row: row["page"] == "/last")
            counted = Counter({row["page"]: row["count"] for row in (await client.get("/counts")).json()})
            assert acknowledged <= counted <= acknowledged + unanswered
            largest = [count for _, count in counted.most_common(10)]
            top = await first(events(client, "/live/top"), lambda top: [row["count"] for row in top] == largest)
            assert all(counted[row["page"]] == row["count"] for row in top)


@needs_clicks
async def test_sigterm_with_a_stream_open_stops_the_job_after_uvicorns_graceful_timeout(tmp_path):
    with serving(tmp_path, "--timeout-graceful-shutdown", "1") as server:
        async with client_of(server) as client:
            top = events(client, "/live/top")
            assert await anext(top) == []
            await client.post("/clicks", json={"page": "/a"})
            assert await anext(top) == [{"page": "/a", "count": 1}]
            server.process.terminate()
            server.wait()
            with pytest.raises((httpx.TransportError, StopAsyncIteration)):
                await anext(top)
    assert "Application shutdown complete" in server.log


@needs_clicks
def test_two_workers_on_one_directory_get_an_error_that_says_what_to_do(tmp_path):
    with serving(tmp_path, "--workers", "2") as server:
        assert "shared=True" in server.wait_for(r"the state directory .* is in use by .*\n")[0]


def test_a_source_that_cannot_open_fails_the_servers_start(tmp_path):
    with serving(tmp_path, app="tests.embedding.unreachable:app") as server:
        assert server.wait() != 0
    assert "the source is unreachable" in server.log
    assert "Application startup failed" in server.log


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
async def test_a_standby_says_why_it_waits_and_ends_on_a_signal(tmp_path, stop):
    state = tmp_path / "state"
    async with Shop(state).job:
        with serving(tmp_path, app="tests.embedding.standby:app", environment={"STANDBY_STATE": str(state)}) as server:
            server.wait_for("waits as a standby.*\n")
            assert f"because {state} is in use by process {os.getpid()}\n" in server.log
            server.process.send_signal(stop)
            server.wait()
    assert server.log.count("waits as a standby") == 1
    assert "because the server was told to stop" in server.log
    assert "Application startup complete" not in server.log
