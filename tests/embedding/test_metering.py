"""The metering example as a user would try it, under uvicorn with several workers."""

import json
from collections import Counter
from decimal import Decimal
from itertools import cycle, islice, permutations

import orjson
import pytest

from tests.checkpoints.killing import live
from tests.embedding.metering import PRICES, event, metering, new_client, total_in, total_of, worker_of
from tests.embedding.server import needs_metering
from tests.helpers import read_json_lines

pytestmark = [needs_metering, pytest.mark.xdist_group("metering")]

HALF_A_PAIR = "\ud800"
BAD_AMOUNTS = [float("nan"), float("inf"), 1e308, 10**400, 0, -1, None, [], "NaN", "sNaN", "Infinity", "", "a"]
BAD_AMOUNTS += ["1e12", "1e999999999", "1e-999999999", "0.0000001", "9" * 5000, HALF_A_PAIR]
BAD_NAMES = [HALF_A_PAIR, "", "x" * 201, 7, None]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """After a kill, one of three workers takes over and one goes on following."""
    with metering(tmp_path_factory.mktemp("metering"), workers=3) as service:
        yield service


@pytest.fixture
async def clients(service):
    async with service.clients() as clients:
        yield clients


async def report(client, *events):
    """As the example asks of its clients, since a busy machine can outlast its timeout."""
    for _ in range(30):
        if (response := await client.post("/usage", json=events)).status_code not in (429, 503):
            break
    assert response.status_code == 204, response.text
    return response


async def total(client, customer):
    return total_in((await client.get(f"/usage/{customer}")).json())


async def live_totals(client, worker, customer):
    async with client.stream("GET", f"/usage/{customer}/live") as response:
        assert (worker_of(response), response.headers["Content-Type"].split(";")[0]) == (worker, "text/event-stream")
        async for line in response.aiter_lines():
            if line.startswith("data:"):
                yield total_in(orjson.loads(line.removeprefix("data:")))


@pytest.mark.parametrize("reads", [60, pytest.param(10_000, marks=pytest.mark.soak)])
async def test_a_fresh_read_in_one_process_has_what_was_sent_to_another(service, clients, reads):
    runner, customer, routes = await service.runner(), f"reader of {reads}", Counter()
    for number, (sender, reader) in enumerate(islice(cycle(permutations(clients.values(), 2)), reads), 1):
        sent = await report(sender, event(number, customer))
        read = await reader.get(f"/usage/{customer}")
        assert total_in(read.json()) == (number, number * PRICES["tokens"])
        assert worker_of(sent) != worker_of(read)
        routes[tuple("runner" if worker_of(each) == runner else "other" for each in (sent, read))] += 1
    assert await service.runner() == runner
    assert routes.keys() == {("runner", "other"), ("other", "runner"), ("other", "other")}
    print(f"\nfresh reads, by who served the send and the read: {dict(routes)}")


async def test_the_dashboard_answers_from_every_worker(service, clients):
    await report(clients[await service.runner()], event(0, "dashboard"))
    for worker, client in clients.items():
        await report(client, event(worker, "dashboard"))
        job = "/api/jobs/metering"
        paths = ["/", "/healthz", "/readyz", "/metrics", "/api/process", job, f"{job}/steps/price/series"]
        paths += [f"{job}/{part}" for part in ("checkpoints", "timeline", "errors", "config", "series", "steps/price")]
        for path in paths:
            response = await client.get(f"/flowlet{path}")
            assert (response.status_code, worker_of(response)) == (200, worker), path
        jobs = (await client.get("/flowlet/api/jobs")).json()["jobs"]
        assert [(each["name"], each["status"]) for each in jobs] == [("metering", "running")]
        # Only the process that runs the job makes checkpoints, so these are its figures.
        assert (await client.get(f"/flowlet{job}/checkpoints")).json()["checkpoints"]


async def test_a_worker_that_does_not_run_the_job_is_ready_at_once(service, clients):
    runner = await service.runner()
    await report(clients[runner], event(1, "early"))
    with metering(service.home.parent, workers=1, name="another", app="examples.metering.app:app") as another:
        async with new_client(another.server.url) as client:
            assert (await client.get("/flowlet/readyz")).status_code == 200
            assert await total(client, "early") == (1, PRICES["tokens"])
    assert await service.runner() == runner


async def test_live_usage_comes_from_workers_that_do_not_run_the_job_and_goes_on_after_a_kill(service, clients):
    runner, events = await service.runner(), []
    streams = {live_totals(client, worker, "live"): [] for worker, client in clients.items() if worker != runner}

    async def see():
        for stream, shown in streams.items():
            while shown[-1:] != [total_of(events)]:
                shown.append(await anext(stream))
                assert shown[-1] == total_of(events[: shown[-1][0]])

    async def send():
        events.append(event(len(events), "live", Decimal("0.1") * 3 ** len(events)))
        async with new_client(service.server.url) as client:
            await report(client, event(0, "someone else"), events[-1])

    try:
        await see()
        for number in range(4):
            if number == 2:
                service.kill(runner)
                await service.runner()
            await send()
            await see()
    finally:
        for stream in streams:
            await stream.aclose()
    assert len(streams) == 2
    assert all(shown == sorted(shown) for shown in streams.values())


async def test_bad_requests_never_take_the_service_down_and_an_unknown_meter_is_set_aside_once(tmp_path):
    good, bystander = [], event("beside a bad one", "ann")
    unknown = event("unknown", "ann", meter="parsecs")
    bad = [[bystander, event(0, "ann") | {"amount": amount}] for amount in BAD_AMOUNTS]
    bad += [[bystander, event(0, "ann") | {field: name}] for field in ("id", "customer", "meter") for name in BAD_NAMES]
    bad += [[event(number, "ann") for number in range(1001)], bystander, [{HALF_A_PAIR: HALF_A_PAIR}], None]
    bodies = [("/usage", json.dumps(each)) for each in bad] + [("/usage", "[{"), ("/usage", b'["\xff"]')]
    for field in "id", "customer":
        bodies += [("/quota", json.dumps({"id": "0", "customer": "ann", field: name})) for name in BAD_NAMES]

    async def misuse(client):
        for path, body in bodies:
            response = await client.post(path, content=body, headers={"Content-Type": "application/json"})
            assert response.status_code in (400, 422), body[:200]
        for customer in "%ED%A0%80", "%00", "x" * 5000:
            assert await total(client, customer) == (0, 0)
        # The most that is allowed.
        good.extend(event(len(good), "ann", "999999999999.999999", "gigabytes") for _ in range(999))
        await report(client, unknown, *good[-999:])
        await report(client, event("😀" * 200, "😀" * 200), event("\0", "\0\0"))
        await report(client)
        assert await total(client, "ann") == total_of(good)
        assert await total(client, "😀" * 200) == (1, PRICES["tokens"])
        assert (await client.get("/flowlet/readyz")).status_code == 200

    # The first server is killed, and the second finds whatever that has stored.
    for life, workers in enumerate([2, 1]):
        with metering(tmp_path, workers=workers, name=str(life)) as service:
            async with service.clients() as clients:
                for client in clients.values():
                    await misuse(client)
            if life:
                await service.stop()
        assert "parsecs" not in service.server.log
        assert "Traceback" not in service.server.log
    (letter,) = service.written("dead_letters")
    assert (letter["step"], letter["record"]) == ("price", unknown)


def test_a_calendar_month_is_billed_once_it_ends_with_no_further_usage_though_the_job_was_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("METERING_HOME", str(tmp_path))
    assert live("tests.embedding.month_end", "2024-02-01T00:00:01Z", "first") == (True, ["sent"])
    assert live("tests.embedding.month_end", "2024-02-29T23:59:59.5Z") == (False, [])
    [invoice] = read_json_lines(tmp_path / "invoices.jsonl")
    assert (invoice["from"], invoice["to"]) == ("2024-02-01T00:00:00+00:00", "2024-03-01T00:00:00+00:00")
    assert Decimal(invoice["total"]) == 500 * PRICES["tokens"]
