"""The keys under which things lie in the store. All numbers are big-endian, so bytes sort as numbers do.

m                                   the manifest
b blob                              an in-flight batch, or a batch of pending output
r                                   the link to a remote, if the store is the cache of one
r t number random                   a transaction that the remote may not have yet
s step c table time group key       one entry of a table that has outgrown memory
s step j table time group chunk     a chunk of a table's journal; group is the writer's first key group
s step o subtask                    an operator's memo
s step p split                      a source's position
s step t                            a transactional sink's position
s step w worker                     the marker and position of a sink in a worker that the job no longer has
s step x peer number                a packet of an exchange
"""

from hashlib import blake2b
from typing import NamedTuple

from flowlet.core.keys import encode_key, group_of_encoded

MANIFEST = b"m"
BLOBS = b"b"
STEPS = b"s"
LINK = b"r"
BACKLOG = b"rt"

COLD = b"c"
JOURNAL = b"j"
MEMO = b"o"
POSITION = b"p"
SINK_POSITION = b"t"
RETIRED_SINK = b"w"
PACKET = b"x"

# LMDB's keys end at 511 bytes, and one address may hold two of these.
_LONGEST_KEY = 200
_TIME_BIAS = 2**63
_BYTES = [bytes([number]) for number in range(256)]
_TABLE_AT = 6
TIME_AT = 10
GROUP_AT = 18


class Span(NamedTuple):
    """The addresses from `start` up to, but without, `stop`."""

    start: bytes
    stop: bytes


def span_of(prefix: bytes) -> Span:
    stem = prefix.rstrip(b"\xff")
    return Span(prefix, stem[:-1] + bytes([stem[-1] + 1]))


def after(address: bytes) -> bytes:
    return address + b"\x00"


def blob(number: int) -> bytes:
    return BLOBS + number.to_bytes(8)


def step(step_id: int, section: bytes = b"") -> bytes:
    return STEPS + step_id.to_bytes(4) + section


def steps_from(step_id: int) -> Span:
    return Span(step(step_id), step(2**32 - 1))


def memo(step_id: int, subtask: int) -> bytes:
    return step(step_id, MEMO) + subtask.to_bytes(2)


def position(step_id: int, split: str) -> bytes:
    return step(step_id, POSITION) + fit(encode_key(split))


def packet(step_id: int, peer: int, number: int) -> bytes:
    return step(step_id, PACKET) + bytes([peer]) + number.to_bytes(8)


def table(step_id: int, section: bytes, table_id: int) -> bytes:
    return step(step_id, section) + table_id.to_bytes(4)


def time(ms: int) -> bytes:
    return (ms + _TIME_BIAS).to_bytes(8)


def table_and_time(address: bytes) -> tuple[int, int]:
    return int.from_bytes(address[_TABLE_AT:TIME_AT]), int.from_bytes(address[TIME_AT:GROUP_AT]) - _TIME_BIAS


def group_and_key(key: object) -> bytes:
    encoded = encode_key(key)
    return _BYTES[group_of_encoded(encoded)] + (encoded if len(encoded) <= _LONGEST_KEY else fit(encoded))


def fit(encoded_key: bytes) -> bytes:
    """A long key is replaced by its digest. The value holds the key itself."""
    if len(encoded_key) <= _LONGEST_KEY:
        return encoded_key
    return b"#" + blake2b(encoded_key, digest_size=32).digest()


def prefixes_of_keys(start: bytes, more_bytes: int) -> list[bytes]:
    """How `fit` makes a key begin whose encoding has this start, and up to so many bytes after it."""
    short = [start] if len(start) < _LONGEST_KEY else []
    return short + ([b"#"] if len(start) + more_bytes > _LONGEST_KEY else [])
