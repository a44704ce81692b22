"""The accumulator of the session that a record makes of those it joins."""

from collections.abc import Callable, Sequence
from typing import Any

from flowlet.agg.aggregation import Aggregation

# A session's start, end and accumulator.
Span = tuple[int, int, Any]

# No session is shorter than the gap, so a record cannot reach across one.
MOST_JOINED = 2
# A session that is so many times as long as its neighbour is not copied when the two merge.
_LOPSIDED = 32


def merged_with(aggregator: Aggregation, joined: Sequence[Span], add: Callable[..., Any], *record: Any) -> Any:
    """The record is added to a copy, so that two sessions stay as they are if it fails.

    A session that swallows one neighbour after another would be copied again and again, so it is merged into last.
    """
    if len(joined) < MOST_JOINED:
        return add(joined[0][2] if joined else aggregator.create(), *record)
    merge, empty = aggregator.merge, aggregator.create()
    (older_start, older_end, older), (newer_start, newer_end, newer) = joined
    older_ms, newer_ms = older_end - older_start, newer_end - newer_start
    if older_ms > _LOPSIDED * newer_ms:
        return merge(older, add(merge(empty, newer), *record))
    if newer_ms > _LOPSIDED * older_ms and aggregator.grows_with_records and aggregator.merges_either_way:
        return merge(newer, add(merge(empty, older), *record))
    return add(merge(merge(empty, older), newer), *record)
