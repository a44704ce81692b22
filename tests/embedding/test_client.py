import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from flowlet import JobError
from flowlet.client import connect, connect_async
from flowlet.connectors.app import InboxClosed, InboxUnconfirmed
from flowlet.job.sharing import link
from tests.embedding.shop import Shop, order, sharing
from tests.helpers import until

JOB = """
from dataclasses import dataclass
from flowlet import Flow, agg
from flowlet.connectors.app import Inbox

flow = Flow("counts")
flow.source(Inbox(id="id"), name="orders").key_by("user").aggregate(agg.Count(), name="totals")
flow.source(Inbox(), name="plain").for_each(print)
"""


@contextmanager
def worker(directory):
    (directory / "job.py").write_text(JOB)
    command = [sys.executable, "-m", "flowlet", "run", "job.py", "--state", "state", "--shared"]
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_an_async_client_sends_and_reads_also_after_a_takeover(tmp_path):
    async with sharing(tmp_path) as (first, _), connect_async(tmp_path) as client:
        orders, totals = client.inbox("orders"), client.table("totals")
        await orders.send(order(1), timeout=0)
        await orders.send_many([order(1), order(2, "bob")])
        assert sorted([row async for row in totals.items(fresh=True)]) == [("ann", 1), ("bob", 1)]
        with pytest.raises(InboxClosed, match=r"no inbox 'order', only \['orders'\]"):
            await client.inbox("order").send(order(3))
        with pytest.raises(JobError, match=r"no table 'total', only \['totals', 'seconds'\]"):
            await client.table("total").get("ann")
    async with sharing(tmp_path) as (first, _), connect_async(tmp_path) as client:
        await first.job.stop()
        await client.inbox("orders").send(order(3))
        assert await client.table("totals").get("ann", fresh=True) == 2
    with pytest.raises(InboxClosed, match="client has been closed"):
        await orders.send(order(4))


async def test_without_a_job_a_client_says_where_it_looked_and_makes_nothing(tmp_path):
    async with connect_async(tmp_path / "typo") as client:
        with pytest.raises(InboxClosed, match=r"not accepted.*no process is running it on .*typo"):
            await client.inbox("orders").send(order(1), timeout=0.01)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_plain_client_reaches_a_worker_from_threads_and_forks_and_through_a_kill(tmp_path):
    with connect(tmp_path / "state") as client:
        orders, totals = client.inbox("orders"), client.table("totals")
        with worker(tmp_path), ThreadPoolExecutor(4) as threads:
            orders.send(order(0), timeout=60)
            list(threads.map(orders.send, map(order, range(40))))
            orders.send_many(order(("many", number), number) for number in range(600))
            assert len(dict(totals.items(fresh=True))) == 601
            assert next(totals.items())[1] in (1, 40)
            if not (child := os.fork()):
                try:
                    orders.send(order("fork"))
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        with worker(tmp_path) as process:
            orders.send_many([order("fork"), order("last")], timeout=60)
            assert totals.get("ann", fresh=True) == 42
            process.terminate()
            assert process.wait(60) == 0
    with pytest.raises(JobError, match="client has been closed"):
        totals.get("ann")


async def test_a_job_that_is_frozen_is_given_up_and_no_send_piles_up(tmp_path, monkeypatch):
    with worker(tmp_path) as process:
        async with connect_async(tmp_path / "state") as client:
            await client.inbox("plain").send(1, timeout=60)
            monkeypatch.setattr(link, "PATIENCE_SECONDS", 1.2)
            before = client._link.connection
            await before.caller.close()
            await until(lambda: client._link.connection not in (before, None))
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(InboxUnconfirmed, match="stopped answering"):
                await client.inbox("plain").send(2)
            with pytest.raises(InboxClosed, match=r"not accepted.*does not answer"):
                await client.inbox("plain").send(3, timeout=0.2)


async def test_a_class_that_the_job_lacks_is_refused_and_the_job_goes_on(tmp_path):
    with worker(tmp_path):
        async with connect_async(tmp_path / "state") as client:
            with pytest.raises(InboxClosed, match=r"not accepted.*cannot load it.*Send plain data"):
                await client.inbox("plain").send(Shop, timeout=60)
            await client.inbox("plain").send(1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_another_user_cannot_use_the_socket_even_in_a_directory_that_is_open_to_all():
    def as_nobody(directory):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        code = 1
        try:
            os.setuid(65534)
            os.listdir(directory)
            with connect(directory) as client:
                client.inbox("orders").send(order(1))
        except InboxClosed as error:
            code = 0 if "only the user who runs it" in str(error) else 2
        finally:
            os._exit(code)

    def as_its_user(directory):
        with connect(directory) as client:
            client.inbox("orders").send(order(2))

    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (directory := Path(name)).chmod(0o777)
        (directory / "shared").mkdir()
        (directory / "shared").chmod(0o777)
        async with sharing(directory, 1) as (shop,):
            (directory / "shared" / "socket").chmod(0o777)
            await asyncio.to_thread(as_its_user, directory)
            assert await asyncio.to_thread(as_nobody, directory) == 0
            assert await shop.total() == 1


async def test_a_job_whose_directory_was_moved_leaves_the_socket_of_the_next_one_alone(tmp_path):
    async with sharing(tmp_path / "state", 1) as (old,):
        (tmp_path / "state").rename(tmp_path / "moved")
        async with sharing(tmp_path / "state", 1):
            await old.job.stop()
            async with connect_async(tmp_path / "state") as client:
                await client.inbox("orders").send(order(1))
