"""Writes numbers to rolling parts, and kills itself at its nth step of a roll."""

import asyncio
import sys
from itertools import count
from pathlib import Path

from flowlet import Checkpoints, Flow
from flowlet.connectors.files import CsvSink, JsonLinesSink, sink
from flowlet.connectors.memory import IterableSource
from tests.checkpoints.killing import die

RECORDS = 200


def main(folder, fatal_step):
    steps, claim = count(), sink.claim

    def claim_and_die(path):
        is_roll = not path.exists() and not path.stem.endswith("000001")
        if is_roll and next(steps) == fatal_step:
            die("before")
        file = claim(path)
        if is_roll and next(steps) == fatal_step:
            die("after")
        return file

    sink.claim = claim_and_die
    flow = Flow("roll")
    records = flow.source(IterableSource([{"n": n} for n in range(RECORDS)]))
    records.sink(CsvSink(folder / "out.csv", max_bytes=200))
    records.sink(JsonLinesSink(folder / "out.jsonl", max_bytes=400))
    asyncio.run(flow.run(checkpoints=Checkpoints(folder / "state")))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
