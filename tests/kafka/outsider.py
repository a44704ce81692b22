"""Another client, confluent-kafka, which sets the tests' scenes and checks what flowlet wrote."""

import asyncio
import functools
import time
from contextlib import closing
from uuid import uuid4

import orjson
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ResourcePatternType,
    ResourceType,
)

TIMEOUT = 90


def threaded(method):
    """The client blocks, and the job under test shares the test's loop."""
    return functools.wraps(method)(lambda *args, **kwargs: asyncio.to_thread(method, *args, **kwargs))


def unique(prefix):
    return f"{prefix}-{uuid4().hex[:10]}"


def patiently(condition):
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            if outcome := condition():
                return outcome
        except KafkaException:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Outsider:
    def __init__(self, address):
        self.address = address
        self._settings = {"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 300}
        self._admin = AdminClient(self._settings)

    def producer(self, **settings):
        return Producer({**self._settings, "enable.idempotence": "transactional.id" in settings, **settings})

    def consumer(self, group="outsider", **settings):
        usual = {"enable.auto.commit": False, "isolation.level": "read_committed", "fetch.wait.max.ms": 10}
        return Consumer({**self._settings, "group.id": group, **usual, **settings})

    def await_coordinators(self):
        """A broker makes them on first use, which on a busy machine can outlast the patience of a job's start."""
        self.producer(**{"transactional.id": "first-use", "retry.backoff.ms": 10}).init_transactions(TIMEOUT)
        with closing(self.consumer("first-use")) as consumer:
            patiently(lambda: consumer.committed([TopicPartition("first-use", 0)], TIMEOUT))

    @threaded
    def topic(self, partitions=1, name=None, replicas=1, **settings):
        """`replicas` is their number, or a list of their nodes."""
        name = name or unique("topic")
        config = {key.replace("_", "."): str(value) for key, value in settings.items()}
        where = {"replication_factor": replicas} if isinstance(replicas, int) else {"replica_assignment": [replicas]}
        self._admin.create_topics([NewTopic(name, partitions, config=config, **where)])[name].result()
        self._await_leaders(name, partitions)
        return name

    @threaded
    def grow(self, topic, partitions):
        self._admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()
        self._await_leaders(topic, partitions)

    @threaded
    def delete(self, topic):
        self._admin.delete_topics([topic])[topic].result()
        patiently(lambda: topic not in self._admin.list_topics(timeout=TIMEOUT).topics)

    @threaded
    def configure(self, topic, name, value):
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        self._admin.incremental_alter_configs([resource])[resource].result()
        patiently(lambda: self._admin.describe_configs([resource])[resource].result()[name].value == str(value))

    @threaded
    def setting(self, topic, name):
        resource = ConfigResource("topic", topic)
        return patiently(lambda: self._admin.describe_configs([resource])[resource].result()[name].value)

    @threaded
    def await_partition(self, topic, condition=bool):
        """Returns the metadata of the first partition, once it meets the condition."""

        def found():
            partition = self._admin.list_topics(topic, TIMEOUT).topics[topic].partitions.get(0)
            return partition is not None and condition(partition) and partition

        return patiently(found)

    @threaded
    def trim(self, topic, before, partition=0):
        """As retention would."""
        for future in self._admin.delete_records([TopicPartition(topic, partition, before)]).values():
            future.result()

    @threaded
    def allow(self, user, kind, name, *operations):
        pattern, who = ResourcePatternType.PREFIXED, f"User:{user}"
        bindings = [
            AclBinding(ResourceType[kind], name, pattern, who, "*", AclOperation[each], AclPermissionType.ALLOW)
            for each in operations
        ]
        for future in self._admin.create_acls(bindings).values():
            future.result()

    @threaded
    def write(self, topic, values, partition=0, key=None, timestamp=None, headers=None, producer=None):
        """Bytes and None go as they are, and the rest as JSON. `key` and `timestamp` are functions of the value."""
        producer, errors = self.producer() if producer is None else producer, []
        for value in values:
            producer.produce(
                topic,
                value if value is None or isinstance(value, bytes) else orjson.dumps(value),
                key=key and key(value),
                partition=partition,
                timestamp=timestamp(value) if timestamp else 0,
                headers=headers,
                on_delivery=lambda error, _: error and errors.append(error),
            )
        assert producer.flush(TIMEOUT) == 0 and not errors, errors

    @threaded
    def transactional_producer(self, name=None):
        producer = self.producer(**{"transactional.id": name or unique("outsider"), "retry.backoff.ms": 10})
        producer.init_transactions(TIMEOUT)
        return producer

    async def transact(self, producer, topic, values, commit=True, **options):
        """It returns when the topic holds the transaction's end."""
        producer.begin_transaction()
        await self.write(topic, values, producer=producer, **options)
        end = await self.end(topic)
        await asyncio.to_thread(producer.commit_transaction if commit else producer.abort_transaction, TIMEOUT)
        await asyncio.to_thread(patiently, lambda: self._ends(topic, 1)[0] > end)

    @threaded
    def end(self, topic):
        return sum(self._ends(topic, self._partitions(topic)))

    @threaded
    def committed(self, group, topic, partitions=1):
        with closing(self.consumer(group)) as consumer:
            places = [TopicPartition(topic, number) for number in range(partitions)]
            return [place.offset for place in consumer.committed(places, TIMEOUT)]

    @threaded
    def commit(self, group, topic, offset):
        with closing(self.consumer(group)) as consumer:
            patiently(lambda: consumer.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False))

    @threaded
    def messages(self, topic, at_least=0, settled=True):
        """All that is committed, once that is `at_least` so many and, if `settled`, no transaction is open."""
        partitions, deadline = self._partitions(topic), time.monotonic() + TIMEOUT
        ends = patiently(lambda: self._ends(topic, partitions)) if settled else [0] * partitions
        found, unfinished = [], set(range(partitions))
        with closing(self.consumer(**{"enable.partition.eof": True, "auto.offset.reset": "earliest"})) as consumer:
            # OFFSET_BEGINNING would cost half a second.
            consumer.assign([TopicPartition(topic, number, 0) for number in unfinished])
            while unfinished or len(found) < at_least:
                assert time.monotonic() < deadline, f"{topic} has {len(found)} messages, in place of {at_least}"
                for message in consumer.consume(10_000, 0.02):
                    if message.error() is None:
                        found.append(message)
                        unfinished.add(message.partition())
                    elif message.error() == KafkaError._PARTITION_EOF and message.offset() >= ends[message.partition()]:
                        unfinished.discard(message.partition())
        return found

    async def values(self, topic, at_least=0, settled=True):
        return [orjson.loads(message.value()) for message in await self.messages(topic, at_least, settled)]

    def _partitions(self, topic):
        return patiently(lambda: len(self._admin.list_topics(topic, TIMEOUT).topics[topic].partitions))

    def _ends(self, topic, partitions):
        asked = {TopicPartition(topic, number): OffsetSpec.latest() for number in range(partitions)}
        futures = self._admin.list_offsets(asked, request_timeout=TIMEOUT)
        return [futures[place].result().offset for place in asked]

    def _await_leaders(self, topic, partitions):
        patiently(lambda: self._partitions(topic) == partitions and self._ends(topic, partitions))
