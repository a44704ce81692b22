"""Creates the topics, feeds the worker with orders, and prints what the worker publishes. It is plain aiokafka."""

import asyncio
import random
from contextlib import suppress

import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from .topics import BROKERS, ORDERS, REJECTED, REVENUE

SHOPS = ("lisbon", "nairobi", "osaka", "quito")


async def create_topics() -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=BROKERS)
    await admin.start()
    await admin.create_topics([NewTopic(name, 3, 1) for name in (ORDERS, REVENUE, REJECTED)])
    await admin.close()
    await asyncio.sleep(1)  # Until a new topic has its leaders, aiokafka logs each retry.


async def send_orders() -> None:
    async with AIOKafkaProducer(bootstrap_servers=BROKERS, enable_idempotence=True) as producer:
        while True:
            order = orjson.dumps({"shop": random.choice(SHOPS), "cents": random.randrange(100, 10_000)})
            # Now and then one is cut short, and becomes a dead letter.
            await producer.send(ORDERS, order[:10] if random.random() < 0.001 else order)
            await asyncio.sleep(0.01)


async def print_revenue() -> None:
    async with AIOKafkaConsumer(REVENUE, bootstrap_servers=BROKERS, isolation_level="read_committed") as consumer:
        async for message in consumer:
            print(message.value.decode(), flush=True)


async def main() -> None:
    await create_topics()
    print(f"Sending orders to {BROKERS}. The worker's results follow. Ctrl-C stops.", flush=True)
    await asyncio.gather(send_orders(), print_revenue())


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
