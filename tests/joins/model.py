"""Joins done the slow and obvious way, one record at a time. A record is `(key, time, number)`."""

from math import inf


class Model:
    """`pairs` gets `(time, left, right)` when a join must emit it."""

    def __init__(self, delay):
        self.delay = delay
        self.watermarks = [-inf, -inf]
        self.pairs = []
        self.late = []

    @property
    def watermark(self):
        return min(self.watermarks)

    def send(self, side, record):
        if not self.take(side, record):
            self.late.append(record)
        self.advance(side, record[1] - self.delay)

    def advance(self, side, watermark):
        self.watermarks[side] = max(self.watermarks[side], watermark)
        self.fire()


class IntervalModel(Model):
    def __init__(self, delay, lower, upper, how):
        super().__init__(delay)
        self.lower, self.upper = lower, upper
        self.outer = how in ("left", "outer"), how in ("right", "outer")
        self.seen = [], []
        self.settled = set()

    def take(self, side, record):
        if record[1] < self.watermark:
            return False
        for other in self.seen[1 - side]:
            left, right = (other, record) if side else (record, other)
            if left[0] is not None and left[0] == right[0] and self.lower <= right[1] - left[1] <= self.upper:
                self.pairs.append((max(left[1], right[1]), left, right))
                self.settled |= {left, right}
        self.seen[side].append(record)
        return True

    def fire(self):
        for side, reach in enumerate((self.upper, -self.lower)):
            for record in self.seen[side] if self.outer[side] else ():
                if record not in self.settled and (record[0] is None or record[1] + reach < self.watermark):
                    self.settled.add(record)
                    self.pairs.append((record[1], None, record) if side else (record[1], record, None))


class WindowModel(Model):
    def __init__(self, delay):
        super().__init__(delay)
        # `{(key, start, end): [(side, record)]}`
        self.open = {}

    def fire(self):
        for window in [window for window in self.open if window[2] <= self.watermark]:
            members = self.open.pop(window)
            self.pairs += [(window[2] - 1, a, b) for i, a in members for j, b in members if (i, j) == (0, 1)]


class SlidingModel(WindowModel):
    def __init__(self, delay, size, every, offset=0):
        super().__init__(delay)
        self.size, self.every, self.offset = size, every, offset

    def take(self, side, record):
        key, time, _ = record
        starts = [start for start in range(time - self.size + 1, time + 1) if (start - self.offset) % self.every == 0]
        still_open = [start for start in starts if start + self.size > self.watermark]
        for start in still_open if key is not None else ():
            self.open.setdefault((key, start, start + self.size), []).append((side, record))
        return bool(still_open or not starts)


class SessionModel(WindowModel):
    def __init__(self, delay, gap):
        super().__init__(delay)
        self.gap = gap

    def take(self, side, record):
        key, time, _ = record
        touched = [w for w in self.open if w[0] == key and w[1] < time + self.gap and time < w[2]]
        start, end = min([time, *(w[1] for w in touched)]), max([time + self.gap, *(w[2] for w in touched)])
        if end <= self.watermark:
            return False
        if key is not None:
            members = [member for window in touched for member in self.open.pop(window)]
            self.open[key, start, end] = [*members, (side, record)]
        return True
