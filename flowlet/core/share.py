"""One worker's part of a job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from zlib import crc32

_LAST_NUMBER = re.compile(r"[0-9]{1,18}(?=[^0-9]*\Z)")

# By source, the worker of each split that was known when the job was divided.
Dealt = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Share:
    worker: int = 0
    workers: int = 1
    dealt: Dealt = field(default_factory=dict)

    def owner(self, source: str, split: str) -> int:
        """Splits that appear later go by their names, and numbered ones to each worker in turn. Stores rely on this."""
        if (worker := self.dealt.get(source, {}).get(split)) is not None:
            return worker
        number = _LAST_NUMBER.search(split)
        stem = _LAST_NUMBER.sub("", split).encode(errors="surrogatepass")
        return (crc32(stem) + (int(number[0]) if number else 0)) % self.workers
