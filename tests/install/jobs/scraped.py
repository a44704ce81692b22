import asyncio

from prometheus_client import generate_latest
from totals import flow

from flowlet import Job
from flowlet.metrics import Prometheus


async def main():
    prometheus = Prometheus()
    async with Job(flow(), reporters=[prometheus]) as job:
        await job.wait()
    print(generate_latest(prometheus.registry).decode())


asyncio.run(main())
