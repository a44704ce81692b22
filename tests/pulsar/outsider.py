"""Another user of the broker, with the official client's public interface."""

import asyncio
import os
from contextlib import closing
from uuid import uuid4

import httpx
import orjson
import pulsar

TIMEOUT = 60


class Outsider:
    def __init__(self, url, admin_url):
        self.url, self.admin_url = url, admin_url
        self._http = httpx.Client(base_url=f"{admin_url}/admin/v2/", timeout=TIMEOUT)
        self.close = self._http.close

    def client(self):
        return closing(pulsar.Client(self.url, logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)))

    def admin(self, method, path, body=None):
        response = self._http.request(method, path, json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def manage(self, method, topic, action="", body=None):
        return self.admin(method, f"{topic.replace('://', '/')}/{action}".rstrip("/"), body)

    def namespace(self, **policies):
        name = f"public/{uuid4().hex[:12]}"
        self.admin("PUT", f"namespaces/{name}", policies)
        return name

    def topic(self, partitions=0, namespace="public/kept"):
        """In the default namespace here, messages are retained although nobody subscribes."""
        topic = f"persistent://{namespace}/{uuid4().hex[:12]}"
        self.manage("PUT", topic, *(("partitions", partitions) if partitions else ()))
        return topic

    async def send(self, topic, values, batch=1, chunked=False, **fields):
        """Values other than bytes and None go as JSON, in producer's batches of `batch`."""

        def send():
            results = []
            with self.client() as client:
                producer = client.create_producer(
                    topic,
                    batching_enabled=batch > 1,
                    batching_max_messages=max(batch, 2),
                    batching_max_publish_delay_ms=TIMEOUT * 1000,
                    block_if_queue_full=True,
                    chunking_enabled=chunked,
                )
                for value in values:
                    content = value if isinstance(value, bytes | None) else orjson.dumps(value)
                    producer.send_async(content, lambda result, _: results.append(result), **fields)
                producer.flush()
            assert set(results) == {pulsar.Result.Ok}

        await asyncio.to_thread(send)

    async def send_amid_others(self, topic, large, small):
        """One producer sends `large` in chunks, and another sends `small` again and again meanwhile."""

        def send():
            results = []
            with self.client() as one, self.client() as another:
                chunking, plain = one.create_producer(topic, chunking_enabled=True), another.create_producer(topic)
                chunking.send_async(large, lambda result, _: results.append(result))
                while not results:
                    plain.send(small)
            assert results == [pulsar.Result.Ok]

        await asyncio.to_thread(send)

    async def messages(self, topic):
        """All that the topic has now, one partition after the other."""

        def read():
            messages = []
            with self.client() as client:
                for partition in client.get_topic_partitions(topic):
                    reader = client.create_reader(partition, pulsar.MessageId.earliest)
                    while reader.has_message_available():
                        messages.append(reader.read_next(TIMEOUT * 1000))
            return messages

        return await asyncio.to_thread(read)

    async def values(self, topic):
        return [orjson.loads(message.data()) for message in await self.messages(topic)]

    def ledgers(self, topic):
        """Has the broker delete what it need not keep, and returns how many ledgers are left."""
        self.manage("POST", topic, "trim")
        return len(self.ledger_ids(topic))

    def ledger_ids(self, topic):
        return [ledger["ledgerId"] for ledger in self.manage("GET", topic, "internalStats")["ledgers"]]

    def subscription(self, topic):
        return self.manage("GET", topic, "stats?getPreciseBacklog=true")["subscriptions"]["job"]

    def dispatched(self, topic):
        """How many messages and chunks the job's present consumer has been sent."""
        return sum(each["msgOutCounter"] for each in self.subscription(topic)["consumers"])

    def expire(self, topic):
        """Moves the job's subscription past all messages, as a TTL or a quota does."""
        self.manage("POST", topic, "subscription/job/skip_all")
