"""The metering example's job on a clock that is set to a date: python -m tests.embedding.month_end NOW [ID]."""

import asyncio
import sys
import time
from datetime import datetime
from types import SimpleNamespace

from examples.metering.job import HOME, Usage, job, usage
from flowlet.core import clock
from tests.checkpoints.killing import die
from tests.helpers import until


async def main(now, id=None):
    ahead = datetime.fromisoformat(now).timestamp() - time.time()
    clock.time = SimpleNamespace(time=lambda: time.time() + ahead, time_ns=lambda: time.time_ns() + int(ahead * 1e9))
    async with job:
        if id is not None:
            await usage.send(Usage(id=id, customer="ann", meter="tokens", amount=500))
            die("sent")
        invoices = HOME / "invoices.jsonl"
        await until(lambda: invoices.exists() and invoices.stat().st_size)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
