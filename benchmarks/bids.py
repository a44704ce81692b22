"""The seeded input of the workloads: bids at 10,000 a second of event time, each up to 1,999 ms behind."""

import os
import random

import orjson

from benchmarks.harness import CACHE

START_MS = 1_700_000_000_000
DELAY_MS = 2000
CHANNELS = ("web", "ios", "android", "partner")


def bids(count, seed=1):
    uniform = random.Random(seed).random
    for number in range(count):
        yield {
            "auction": int(1000 * uniform() ** 3),
            "bidder": int(100_000 * uniform()),
            "price": 1 + int(10_000 * uniform()),
            "channel": CHANNELS[int(len(CHANNELS) * uniform())],
            "ts": START_MS + number // 10 - int(DELAY_MS * uniform()),
        }


def cached_json_lines(name, records):
    path = CACHE / f"{name}.jsonl"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.draft")
        with draft.open("wb") as file:
            file.writelines(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)
        draft.rename(path)
    return path


def bids_file(count):
    return cached_json_lines(f"bids-{count}", bids(count))


def dealt(path, count):
    """A folder in which the file's lines are dealt in turn into so many files."""
    folder = path.with_name(f"{path.stem}-in-{count}")
    if not folder.exists():
        (draft := folder.with_suffix(f".{os.getpid()}.draft")).mkdir()
        lines = path.read_bytes().splitlines(keepends=True)
        for number in range(count):
            (draft / f"{number}.jsonl").write_bytes(b"".join(lines[number::count]))
        draft.rename(folder)
    return folder
