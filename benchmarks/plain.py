"""The workloads as plain loops, which are the limit for Python callbacks: no checkpoints, no calls, no framework.

Each returns how many results it made and their sum. With `rows`, it also appends every window's whole row.
"""

from orjson import loads

from benchmarks.bids import DELAY_MS

BLOCK_BYTES = 1 << 16
END_OF_TIME = 2**62


def blocks(path):
    with open(path, "rb") as file:
        while lines := file.readlines(BLOCK_BYTES):
            yield map(loads, lines)


def etl(path, rows=None):
    count = total = 0
    for bids in blocks(path):
        results = [(bid["auction"], bid["price"] * 908 // 1000) for bid in bids if bid["price"] > 2000]
        count += len(results)
        total += sum([result[1] for result in results])
        if rows is not None:
            rows += results
    return count, total


def keyed(path, rows=None):
    count = total = 0
    spent = {}
    for bids in blocks(path):
        results = []
        for bid in bids:
            bidder = bid["bidder"]
            spent[bidder] = running = spent.get(bidder, 0) + bid["price"]
            results.append((bidder, running))
        count += len(results)
        total += sum([result[1] for result in results])
        if rows is not None:
            rows += results
    return count, total


def with_watermarks(path, add):
    """Calls `add` for each block, and yields the watermark after it. No bid is late, so a block is fine enough."""
    for bids in blocks(path):
        yield add(bids)["ts"] - DELAY_MS
    yield END_OF_TIME


def tumbling(path, rows=None, size=10_000):
    count = total = 0
    windows = {}

    def add(bids):
        for bid in bids:
            start = bid["ts"] // size * size
            sums = windows.get(start)
            if sums is None:
                sums = windows[start] = {}
            auction = bid["auction"]
            sums[auction] = sums.get(auction, 0) + bid["price"]
        return bid

    for watermark in with_watermarks(path, add):
        for start in [start for start in windows if start + size <= watermark]:
            sums = windows.pop(start)
            count += len(sums)
            total += sum(sums.values())
            if rows is not None:
                rows += [(auction, start, start + size, value) for auction, value in sums.items()]
    return count, total


def sliding(path, rows=None, size=10_000, every=2000):
    count = total = 0
    slices = {}
    end = None

    def add(bids):
        for bid in bids:
            start = bid["ts"] // every * every
            counts = slices.get(start)
            if counts is None:
                counts = slices[start] = {}
            auction = bid["auction"]
            counts[auction] = counts.get(auction, 0) + 1
        return bid

    for watermark in with_watermarks(path, add):
        while slices and (due := end or min(slices) + every) <= watermark:
            window = {}
            for start in range(due - size, due, every):
                for auction, seen in slices.get(start, {}).items():
                    window[auction] = window.get(auction, 0) + seen
            slices.pop(due - size, None)
            end = due + every
            count += len(window)
            total += sum(window.values())
            if rows is not None:
                rows += [(auction, due - size, due, value) for auction, value in window.items()]
    return count, total


def session(path, rows=None, gap=5000):
    """A bidder's open sessions are `(start, end, count)`. Each is filed under the second in which it may end."""
    count = total = 0
    sessions = {}
    expiring = {}

    def add(bids):
        for bid in bids:
            bidder, start = bid["bidder"], bid["ts"]
            end, seen, apart = start + gap, 1, []
            for other in sessions.get(bidder, ()):
                if other[0] < end and start < other[1]:
                    start, end, seen = min(start, other[0]), max(end, other[1]), seen + other[2]
                else:
                    apart.append(other)
            apart.append((start, end, seen))
            sessions[bidder] = apart
            due = expiring.get(end // 1000)
            if due is None:
                due = expiring[end // 1000] = []
            due.append(bidder)
        return bid

    for watermark in with_watermarks(path, add):
        for second in sorted(second for second in expiring if (second + 1) * 1000 <= watermark):
            for bidder in expiring.pop(second):
                left = []
                for start, end, seen in sessions.pop(bidder, ()):
                    if end <= watermark:
                        count += 1
                        total += seen
                        if rows is not None:
                            rows.append((bidder, start, end, seen))
                    else:
                        left.append((start, end, seen))
                if left:
                    sessions[bidder] = left
    return count, total
