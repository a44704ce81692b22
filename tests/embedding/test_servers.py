"""A shared job under real uvicorn and gunicorn, through kills, reloads and deploys. `pytest -s` shows the figures."""

import signal
from contextlib import ExitStack
from statistics import median
from time import monotonic

import pytest

from tests.embedding.load import Load
from tests.embedding.metering import metering
from tests.embedding.server import needs_gunicorn, needs_metering
from tests.helpers import until

pytestmark = needs_metering

UVICORN, GUNICORN, PRELOAD = KINDS = "uvicorn", "gunicorn", "gunicorn --preload"
PERIOD = 0.25


def case(kind, times, *, soak=False):
    marks = [needs_gunicorn] * (kind != UVICORN) + [pytest.mark.soak] * soak
    return pytest.param(kind, times, marks=marks, id=f"{kind.replace(' --', '-')}-{times}")


def assert_no_errors_in(service):
    assert "Traceback" not in service.server.log, service.server.log


@pytest.mark.parametrize(("kind", "kills"), [case(UVICORN, 2), *(case(kind, 50, soak=True) for kind in KINDS)])
async def test_everything_counts_once_though_the_process_that_runs_the_job_is_killed(tmp_path, kind, kills):
    gaps = []
    with metering(tmp_path, kind, period=PERIOD) as service:
        await service.until_ready()
        load = Load(service.server.url, seed=kills)
        async with load.running():
            for _ in range(kills):
                # The last one's replacement may still be starting.
                await service.until_ready(but_for=1)
                runner = await service.runner()
                await load.until_some_is_served()
                service.kill(runner)
                killed = monotonic()
                await load.send_one()
                gaps.append(monotonic() - killed)
            await load.until_some_is_served()
        await load.check(service)
    assert_no_errors_in(service)
    print(f"\n{kind}, {kills} kills: served again after {median(gaps):.2f} s (median), {max(gaps):.2f} s (worst)")
    print(load.summary())


@pytest.mark.parametrize(("kind", "reloads"), [case(PRELOAD, 1), *(case(kind, 5, soak=True) for kind in KINDS)])
async def test_everything_counts_once_through_a_reload(tmp_path, kind, reloads):
    # Uvicorn gives up a reload if a new worker is slow to start. With kills, it would wait this long for a dead one.
    patience = ["--timeout-worker-healthcheck=60"] if kind == UVICORN else []
    with metering(tmp_path, kind, *patience, period=PERIOD) as service:
        await service.until_ready()
        load = Load(service.server.url, seed=reloads)
        async with load.running():
            for _ in range(reloads):
                await load.until_some_is_served()
                old = service.workers
                service.server.process.send_signal(signal.SIGHUP)
                await until(lambda: not old & service.workers, 120)  # noqa: B023 (awaited at once)
                await service.until_ready()
            await load.until_some_is_served()
        await load.check(service)
    assert_no_errors_in(service)
    print(f"\n{kind}, {reloads} reloads: {load.summary()}")


@pytest.mark.parametrize(("kind", "deploys"), [case(kind, 5, soak=True) for kind in KINDS])
async def test_everything_counts_once_through_a_deploy_in_which_two_servers_overlap(tmp_path, kind, deploys):
    with ExitStack() as servers:

        async def start(number):
            service = servers.enter_context(metering(tmp_path, kind, name=str(number), period=PERIOD))
            await service.until_ready()
            return service

        old = await start(0)
        load = Load(old.server.url, seed=deploys)
        async with load.running():
            for number in range(1, deploys + 1):
                runner, new = await old.runner(), await start(number)
                load.urls.append(new.server.url)
                await load.until_some_is_served()
                assert await old.runner() == runner
                await old.stop()
                load.urls.remove(old.server.url)
                assert_no_errors_in(old)
                old = new
            await load.until_some_is_served()
        await load.check(old)
    assert_no_errors_in(old)
    print(f"\n{kind}, {deploys} deploys: {load.summary()}")
