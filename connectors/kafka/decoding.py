"""Turns a partition's messages into a chunk."""

from typing import Any

from flowlet import Chunk

from ..brokers import undecodable
from ..typed import DecodeAll
from .partition import Partition
from .record import KafkaRecord

_NO_TIMESTAMP = -1


class Decoder:
    def __init__(self, decode_all: DecodeAll, as_records: bool) -> None:
        self._decode_all = decode_all
        self._as_records = as_records

    def chunk(self, partition: Partition, messages: list[Any]) -> Chunk[Any]:
        values, errors = self._decode_all([message.value for message in messages])
        if partition.has_faults:
            faults = {index: each.fault for index, each in enumerate(messages) if getattr(each, "fault", None)}
            errors = dict(sorted((errors | faults).items()))
        failures = [self._failure(partition, messages[index], error) for index, error in errors.items()]
        if errors:
            values = [value for index, value in enumerate(values) if index not in errors]
            messages = [message for index, message in enumerate(messages) if index not in errors]
        timestamps = [message.timestamp for message in messages]
        if _NO_TIMESTAMP in timestamps:
            timestamps = [None if timestamp == _NO_TIMESTAMP else timestamp for timestamp in timestamps]
        return Chunk(
            _records(partition, messages, values, timestamps) if self._as_records else values,
            (partition.offset, partition.epoch, *partition.origin) if partition.moved else None,
            split=partition.split,
            timestamps=timestamps,
            failures=failures,
            finished=partition.finished,
        )

    def _failure(self, partition: Partition, message: Any, cause: Exception) -> tuple[Any, Exception]:
        error = undecodable(f"at {partition.place}, offset {message.offset}", cause)
        if self._as_records:
            return _records(partition, [message], [message.value], [message.timestamp])[0], error
        return message.value, error


def _records(partition: Partition, messages: list[Any], values: list[Any], times: list[Any]) -> list[KafkaRecord[Any]]:
    topic, number = partition.place
    return [
        KafkaRecord(value, m.key, m.headers, topic, number, m.offset, time, value is None and m.value is None)
        for m, value, time in zip(messages, values, times)
    ]
