"""Reads an object as if it were a file, with few requests and bounded memory."""

import io
from collections import OrderedDict
from collections.abc import Callable, Hashable

_PAGE_BYTES = 256 << 10
_MOST_PAGES, _MOST_AHEAD = 128, 16

# The bytes from a start to an end.
Fetch = Callable[[int, int], memoryview]


class Pages:
    """What one source has fetched last, of all its objects. Only one thread at a time uses it."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[Hashable, int], memoryview] = OrderedDict()

    def read(self, stored: Hashable, size: int, fetch: Fetch, start: int, end: int) -> bytes:
        pages, parts, last = self._pages, [], (end - 1) // _PAGE_BYTES
        for number in range(start // _PAGE_BYTES, last + 1):
            offset = number * _PAGE_BYTES
            if (stored, number) not in pages:
                # As far ahead as has been read in a row, so that little is wasted on an object that must then wait.
                ahead = next((n for n in range(_MOST_AHEAD) if (stored, number - n - 1) not in pages), _MOST_AHEAD)
                data = fetch(offset, min(size, max(last + 1, number + ahead) * _PAGE_BYTES))
                for more, at in enumerate(range(0, len(data), _PAGE_BYTES)):
                    pages[stored, number + more] = data[at : at + _PAGE_BYTES]
            pages.move_to_end((stored, number))
            parts.append(pages[stored, number][max(0, start - offset) : end - offset])
        while len(pages) > _MOST_PAGES:
            pages.popitem(last=False)
        return b"".join(parts)


class RangeReader(io.RawIOBase):
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self._size, self._read, self._place = name, size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """An object has no holes, so SEEK_DATA is SEEK_SET."""
        self._place = offset + {io.SEEK_CUR: self._place, io.SEEK_END: self._size}.get(whence, 0)
        return self._place

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._size, self._place + size)
        data = self._read(self._place, end) if end > self._place else b""
        self._place += len(data)
        return data
