"""Turns a partition's messages into a chunk."""

from contextlib import suppress
from typing import Any

from flowlet import Chunk

from ..brokers import undecodable
from ..typed import DecodeAll
from .ids import spell
from .partition import Partition
from .record import PulsarRecord


class Decoder:
    def __init__(self, decode_all: DecodeAll, as_records: bool) -> None:
        self._decode_all = decode_all
        self._as_records = as_records

    def chunk(self, partition: Partition, messages: list[Any]) -> Chunk[Any]:
        payloads = [None if not (data := each.data()) and each.has_null_value() else data for each in messages]
        values, errors = self._decode_all(payloads)
        as_records = self._as_records
        records, timestamps, failures = [], [], []
        for index, (message, value) in enumerate(zip(messages, values)):
            try:
                if index in errors:
                    raise errors[index]
                records.append(_record(partition, message, value) if as_records else value)
            except Exception as error:
                failures.append(self._failure(partition, message, error))
            else:
                timestamps.append(message.event_timestamp() or message.publish_timestamp())
        return Chunk(
            records,
            partition.position,
            split=partition.split,
            timestamps=timestamps,
            failures=failures,
            finished=partition.finished,
        )

    def _failure(self, partition: Partition, message: Any, cause: Exception) -> tuple[Any, Exception]:
        error = undecodable(f"{spell(message.message_id())} of {partition.split}", cause)
        if self._as_records:
            with suppress(UnicodeDecodeError):  # The key or a property may be what is at fault.
                return _record(partition, message, message.data()), error
        return message.data(), error


def _record(partition: Partition, message: Any, value: Any) -> PulsarRecord[Any]:
    identity = message.message_id()
    return PulsarRecord(
        value,
        message.partition_key() or None,
        message.properties(),
        partition.topic,
        partition.number,
        (identity.ledger_id(), identity.entry_id(), identity.batch_index()),
        message.event_timestamp() or message.publish_timestamp(),
        value is None and message.has_null_value(),
    )
