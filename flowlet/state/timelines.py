"""Many entries for one key, in order: the records on one side of a join, sessions, or the keys of a map."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

from .kinds import PairTable
from .table import StateTable
from .timers import NEVER

# A time or a rank, and whatever belongs to it.
Entry = tuple[Any, ...]
Page = tuple[Entry, ...]
# Each page's earliest time (unused for the first page), each page's number, and the next free number.
Directory = list[Any]

_PAGE_SIZE = 64


class Timelines:
    """A key's root is its one page, or else a directory of pages.

    So adding, finding and checkpointing an entry cost a page, however many entries its key has.
    Entries of one time stay in the order they came.
    """

    def __init__(self, open_table: Callable[[str, Any], Any], name: str) -> None:
        self._roots: StateTable = open_table(name, StateTable)
        self._root = self._roots.peek
        # {(key, number): page}, for the keys whose root is a directory
        self._pages: PairTable = open_table(f"{name} pages", PairTable)

    def add(self, key: Any, entry: Entry) -> None:
        root = self._root(key)
        if root is None:
            self._roots.put(key, (entry,))
            return
        index = 0 if type(root) is tuple else bisect_right(root[0], entry[0], 1) - 1
        page = self._page(key, root, index)
        at = bisect_left(page, (entry[0] + 1,))
        page = page[:at] + (entry,) + page[at:]  # noqa: RUF005 (unpacking takes three times as long)
        if len(page) <= _PAGE_SIZE:
            self._store(key, root, index, page)
        else:
            # Entries mostly come in order, and then leave full pages behind.
            self._split(key, root, index, page, at if at == _PAGE_SIZE else _PAGE_SIZE // 2)

    def read(self, key: Any, start: int, stop: int, position: int, limit: int, match: bool = False) -> tuple[Page, int]:
        """Some of the entries in `[start, stop)`, and the position of the rest. Position 0 begins, and ends.

        A position holds while nothing is added to the key or taken from it. With `match` the entries are a join's,
        `(time, record, whether it is unmatched)`, and are marked as matched.
        """
        root = self._root(key)
        if root is None:
            return (), 0
        bounds = () if type(root) is tuple else root[0]
        if position:
            index, first = divmod(position, _PAGE_SIZE)
            page = self._page(key, root, index)
        else:
            index = bisect_left(bounds, start, 1) - 1 if bounds else 0
            page = self._page(key, root, index)
            first = bisect_left(page, (start,))
            if first == len(page) and index + 1 < len(bounds):
                index, first = index + 1, 0
                page = self._page(key, root, index)
        end = bisect_left(page, (stop,), first)
        if end > first + limit:
            end = first + limit
            position = index * _PAGE_SIZE + end
        else:
            position = (index + 1) * _PAGE_SIZE if index + 1 < len(bounds) and bounds[index + 1] < stop else 0
        entries = page[first:end]
        if match and any(entry[2] for entry in entries):
            matched = [(time, frozen, False) for time, frozen, _ in entries]
            self._store(key, root, index, (*page[:first], *matched, *page[end:]))
        return entries, position

    def starting_at(self, key: Any, start: int, count: int) -> Page:
        """The first `count` entries from that time on, or all that there are."""
        entries, position = self.read(key, start, NEVER, 0, count)
        while position and len(entries) < count:
            more, position = self.read(key, start, NEVER, position, count - len(entries))
            entries += more
        return entries

    def earliest(self, key: Any) -> int | None:
        root = self._root(key)
        return None if root is None else self._page(key, root, 0)[0][0]

    def remove(self, key: Any, time: int) -> None:
        """For a time that has exactly one entry."""
        root = self._root(key)
        index = 0 if type(root) is tuple else bisect_right(root[0], time, 1) - 1
        page = self._page(key, root, index)
        if len(page) == 1:
            self._drop_page(key, root, index)
        else:
            at = bisect_left(page, (time,))
            self._store(key, root, index, page[:at] + page[at + 1 :])

    def take_before(self, key: Any, stop: int, limit: int) -> tuple[Page, bool]:
        """Removes some of the entries before `stop`, and says whether more are left."""
        root = self._root(key)
        if root is None:
            return (), False
        page = self._page(key, root, 0)
        due = bisect_left(page, (stop,))
        taken = min(due, limit)
        if taken < len(page):
            if taken:
                self._store(key, root, 0, page[taken:])
            return page[:taken], taken < due
        more = type(root) is not tuple and root[0][1] < stop
        self._drop_page(key, root, 0)
        return page, more

    def _page(self, key: Any, root: Any, index: int) -> Page:
        if type(root) is tuple:
            return root
        if self._roots.on_disk:
            self._roots.load((key,))  # A directory can be long, so it is read from the disk once.
        page: Page = self._pages.peek((key, root[1][index]))
        return page

    def _store(self, key: Any, root: Any, index: int, page: Page) -> None:
        if type(root) is tuple:
            self._roots.put(key, page)
        else:
            self._pages.put((key, root[1][index]), page)

    def _split(self, key: Any, root: Any, index: int, page: Page, at: int) -> None:
        directory: Directory = [[page[0][0]], [0], 1] if type(root) is tuple else self._roots.get(key)
        bounds, numbers, free = directory
        bounds.insert(index + 1, page[at][0])
        numbers.insert(index + 1, free)
        directory[2] = free + 1
        self._roots.put(key, directory)
        self._store(key, directory, index, page[:at])
        self._store(key, directory, index + 1, page[at:])

    def _drop_page(self, key: Any, root: Any, index: int) -> None:
        if type(root) is tuple:
            self._roots.delete(key)
            return
        bounds, numbers, _ = directory = self._roots.get(key)
        del bounds[index]
        self._pages.delete((key, numbers.pop(index)))
        if len(numbers) == 1:
            self._roots.put(key, self._page(key, directory, 0))
            self._pages.delete((key, numbers[0]))
