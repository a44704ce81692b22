"""A job that never lets its loop rest, beside the program's threads."""

import threading
import time
from itertools import count

from flowlet import Flow, Job
from flowlet.connectors.memory import IterableSource
from tests.helpers import until


async def test_a_busy_job_pauses_for_a_thread_that_wants_the_gil(monkeypatch):
    def handler():
        while not done.wait(0.0005):
            pass

    done, pauses, sleep = threading.Event(), [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) or sleep(seconds))
    flow, thread = Flow("test"), threading.Thread(target=handler)
    flow.source(IterableSource(count())).for_each(str)
    thread.start()
    try:
        async with Job(flow):
            await until(lambda: len(pauses) > 10)
    finally:
        done.set()
        thread.join()
    assert max(pauses) < 0.001
