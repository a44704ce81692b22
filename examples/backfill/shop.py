"""Plays the shop: writes its past orders to a lake, and then sends new ones to Kafka."""

import asyncio
import os
import random
import time
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import polars as pl
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

BROKERS = os.environ.get("KAFKA_BROKERS", "127.0.0.1:9092")
TOPIC = os.environ.get("KAFKA_TOPIC", "shop-orders")
LAKE = os.environ.get("LAKE", "lake")
# The lake has the orders before this instant. The topic has those from then on, and may have earlier ones too.
EXPORTED = datetime(2024, 2, 1, 3, 0, 4, tzinfo=UTC)

SHOPS = ("lisbon", "nairobi", "osaka", "quito")


class Order(msgspec.Struct):
    shop: str
    at: int
    cents: int
    paid: bool


def order_at(epoch_ms: int) -> Order:
    return Order(random.choice(SHOPS), epoch_ms, random.randrange(100, 10_000), random.random() < 0.9)


def export() -> None:
    """The last hour before the export, in a folder for each shop."""
    end = int(EXPORTED.timestamp() * 1000)
    orders = [msgspec.structs.asdict(order_at(at)) for at in range(end - 3_600_000, end, 10)]
    pl.DataFrame(orders).write_parquet(LAKE, partition_by="shop")


async def main() -> None:
    if not os.path.exists(LAKE):
        export()
    admin = AIOKafkaAdminClient(bootstrap_servers=BROKERS)
    await admin.start()
    await admin.create_topics([NewTopic(TOPIC, 3, 1)])
    await admin.close()
    await asyncio.sleep(1)  # Until a new topic has its leaders, aiokafka logs each retry.
    print(f"The past is in {LAKE}. Sending new orders to {BROKERS}. Ctrl-C stops.", flush=True)
    async with AIOKafkaProducer(bootstrap_servers=BROKERS, enable_idempotence=True) as producer:
        while True:
            order = order_at(int(time.time() * 1000))
            await producer.send(TOPIC, msgspec.json.encode(order), timestamp_ms=order.at)
            await asyncio.sleep(0.01)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
