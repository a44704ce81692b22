"""Lists the rows of a group, for the one time that its accumulator is made anew."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import private_copy
from flowlet.core.errors import StepError
from flowlet.core.results import Row
from flowlet.state.kinds import PairTable
from flowlet.store import addresses

_PAGE = 64


class MemberFinder:
    """The table has no index, so one pass notes what is in memory. That holds for each group until it changes."""

    def __init__(self, members: PairTable) -> None:
        self._members = members
        self._in_memory: dict[Any, list[Any]] = defaultdict(list)
        for (group, key), _ in members.in_memory():
            self._in_memory[group].append(key)

    def take(self, group: Any) -> list[tuple[int, Any, Any]]:
        """`(number, key, value)` for each row, in the order that the group was given them."""
        keys = {*self._in_memory.pop(group, ()), *self._on_disk(group)}
        present = [(member[1], key, member[0]) for key in keys if (member := self._members.peek((group, key)))]
        return sorted(present)

    def _on_disk(self, group: Any) -> Iterator[Any]:
        disk = self._members.disk
        place = first = addresses.group_and_key(group)
        while self._members.on_disk and place.startswith(first):
            place, page = disk.page_after(place, _PAGE)
            if not page:
                return
            own = [entry for entry in page if entry[0].startswith(disk.prefix + first)]
            yield from (pair[1] for pair, _ in disk.decode(own))


def accumulate(aggregator: Aggregation, members: list[tuple[int, Any, Any]], step: str) -> Any:
    accumulator = aggregator.create()
    for number, key, value in members:
        row = Row(key, private_copy(value))
        try:
            accumulator = aggregator.add_at(accumulator, row, number)
        except Exception as error:  # Not for `on_error`: the row is in the group already.
            raise StepError(step, error, row) from error
    return accumulator
