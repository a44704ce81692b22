"""A job behind many web workers: its flow's cost, calls through another process, keyed feeds, and the race.

SERVICE_PARTS=flow,forwarding,feeds,race chooses the parts.
"""

import asyncio
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.harness import CACHE, in_turns, measure, show, verdict
from benchmarks.service.race import race
from flowlet import Checkpoints, Flow, Job
from flowlet.connectors.app import Feed, Inbox, Replies
from flowlet.connectors.memory import IterableSource

ROOT = Path(__file__).parent.parent
RELEASE = "061a330"
EVENTS = 60_000
SENDERS = 200
SECONDS = 2
FEED_RECORDS = 1_000_000


def ratio(ours, theirs):
    return statistics.median(a / b for a, b in zip(ours, theirs))


def release():
    """A folder from which release 0.1 can be imported."""
    if not ((folder := CACHE / f"release-{RELEASE}") / "flowlet" / "connectors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE, "flowlet", "connectors"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        (folder / "connectors").rename(folder / "flowlet" / "connectors")
    return folder


def flow_speed(form, *before):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*before, ROOT]))}
    command = [sys.executable, "-P", "-m", "benchmarks.service.flow", form, str(EVENTS)]
    return float(subprocess.check_output(command, env=environment))


def flow_rows():
    forms = {
        "release 0.1, with ids in a stateful_map": ("by-hand", release()),
        "the same program now": ("by-hand",),
        "Inbox(id=)": ("ids",),
        "Inbox(id=) and send_many": ("bulk",),
    }
    speeds = in_turns(forms, run=flow_speed)
    for name, own in speeds.items():
        times = ratio(own, next(iter(speeds.values())))
        target = f"3: {verdict(times >= 3)}" if name == "Inbox(id=)" else ""
        yield f"events per CPU second: {name}", f"{statistics.median(own):,.0f}", f"{times:.2f}", target


def add_one(seen, record):
    return (seen or 0) + 1, record


class Counting:
    def __init__(self, directory):
        flow, self.inbox, self.replies = Flow("counting"), Inbox(id="id"), Replies(id="id")
        flow.source(self.inbox).key_by("user").stateful_map(add_one).sink(self.replies)
        self.job = Job(flow, checkpoints=Checkpoints(directory), shared=True)

    async def measure(self):
        """Durable sends a second, and the median seconds of a send and of a question on the idle job."""
        records = ({"id": f"{os.getpid()}-{number}", "user": number % SENDERS} for number in count())
        latencies = {self.inbox.send: [], partial(self.inbox.ask, replies=self.replies): []}
        for _ in range(200):
            for call, measured in latencies.items():
                await asyncio.sleep(0.003)
                started = time.perf_counter()
                await call(next(records))
                measured.append(time.perf_counter() - started)

        async def sender():
            sent = 0
            while time.perf_counter() < started + SECONDS:
                await self.inbox.send(next(records))
                sent += 1
            return sent

        started = time.perf_counter()
        sent = sum(await asyncio.gather(*(sender() for _ in range(SENDERS))))
        return sent / (time.perf_counter() - started), *map(statistics.median, latencies.values())


def calls(directory, from_elsewhere=False):
    async def enter():
        async with (counting := Counting(directory)).job:
            if not from_elsewhere:
                return await counting.measure()
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as other:
                return await asyncio.wrap_future(other.submit(calls, directory))

    return asyncio.run(enter())


def forwarding_rows():
    def run(from_elsewhere):
        with tempfile.TemporaryDirectory() as directory:
            return measure(calls, directory, from_elsewhere).answer

    measured = in_turns({"in the job's process": (False,), "from another": (True,)}, run=run)
    local_rates = [rate for rate, _, _ in measured["in the job's process"]]
    for place, runs in measured.items():
        rates, sends, asks = zip(*runs)
        kept, longer, forwarded = ratio(rates, local_rates), ratio(asks, sends), place == "from another"
        target = f"0.6: {verdict(kept >= 0.6)}" * forwarded
        yield f"durable sends a second, {place}", f"{statistics.median(rates):,.0f}", f"{kept:.2f}", target
        times = f"{statistics.median(asks) * 1000:.2f} and {statistics.median(sends) * 1000:.2f} ms"
        yield f"an idle job's ask and send, {place}", times, f"{longer:.2f}", f"1.5: {verdict(longer <= 1.5)}"


def feeding(subscribers, keys):
    """CPU seconds of the job and its readers. Every record is delivered to one of them."""

    async def read(subscription):
        received = 0
        async for _ in subscription:
            received += 1
        return received

    async def run():
        flow, feed = Flow("feeding"), Feed(key="user", when_full="block")
        flow.source(IterableSource({"user": number % keys} for number in range(FEED_RECORDS))).sink(feed)
        readers = asyncio.gather(*(read(feed.subscribe(key=key)) for key in range(subscribers)))
        started = time.process_time()
        await flow.run()
        if sum(await readers) != FEED_RECORDS:
            raise SystemExit("a subscriber has missed records")
        return time.process_time() - started

    return asyncio.run(run())


def feed_rows():
    cases = {"10 subscribers": (10, 10), "the same and 990 of other keys": (1000, 10), "1,000, evenly": (1000, 1000)}
    seconds = in_turns(cases, run=lambda *case: measure(feeding, *case).answer)
    for name, own in seconds.items():
        times = ratio(own, seconds["10 subscribers"])
        target = f"1.2: {verdict(times <= 1.2)}" * ("other keys" in name)
        each = f"{statistics.median(own) / FEED_RECORDS * 1e6:.2f} µs"
        yield f"a keyed feed's record: {name}", each, f"{times:.2f}", target


PARTS = {"flow": flow_rows, "forwarding": forwarding_rows, "feeds": feed_rows}


def main():
    known = [*PARTS, "race"]
    parts = os.environ.get("SERVICE_PARTS", ",".join(known)).split(",")
    if not set(parts) <= set(known):
        raise SystemExit(f"SERVICE_PARTS must name some of {','.join(known)}")
    if rows := [row for part in parts if part in PARTS for row in PARTS[part]()]:
        show("A job behind many web workers", ("figure", "measured", "ratio", "target"), rows)
    if "race" in parts:
        race()
