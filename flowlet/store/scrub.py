"""Looks for damage that no single read would notice, such as a page that hides some of its entries."""

from collections.abc import Iterator
from pathlib import Path

import lmdb

from .addresses import after
from .lmdb_file import damaged, require_all_entries, unsealed


class Scrub:
    """One pass over all entries in order. Each must be sound and findable, and they must be as many as LMDB counts.

    It may be spread over many transactions, because a long one would make the file grow. Whoever writes in between
    adds to `passed` what that changed before `reached`.
    """

    def __init__(self, path: Path) -> None:
        self.reached = b""
        self.passed = 0
        self.done = False
        self._path = path

    def go_on(self, transaction: "lmdb.Transaction[bytes]") -> Iterator[None]:
        """Yields after each entry, and may be left there."""
        cursor = transaction.cursor()
        for address, stored in cursor if cursor.set_range(self.reached) else ():
            unsealed(self._path, address, stored)
            # A new cursor, since one that is on the entry's page would not search from the root.
            if address < self.reached or not transaction.cursor().set_key(address):
                raise damaged(self._path, f"the entry {address.hex()} is out of place")
            self.reached = after(address)
            self.passed += 1
            yield
        require_all_entries(self._path, transaction, self.passed)
        self.done = True

    def finish(self, transaction: "lmdb.Transaction[bytes]") -> None:
        for _ in self.go_on(transaction):
            pass
