"""Windows the slow and obvious way: every window keeps its records, and every step looks at every window."""

from dataclasses import dataclass, field
from itertools import count
from math import inf


@dataclass(frozen=True)
class Rule:
    """A trigger that repeats: "count" records, or each multiple of "event" or "processing" time."""

    kind: str
    amount: int


@dataclass(frozen=True)
class Case:
    # "tumbling" has an offset as its `second`, and "sliding" and "count" have an `every`.
    kind: str
    size: int
    second: int
    clock: bool = False
    at_end: bool = True
    early: Rule | None = None
    late: Rule | None = None
    lateness: int = 0
    accumulation: str = "accumulating"
    delay: int = 0

    @property
    def in_time(self):
        return self.kind not in ("count", "global")


@dataclass(eq=False)
class Window:
    key: object
    start: float
    end: float
    # `(time, arrival, record)`
    records: list = field(default_factory=list)
    unshown: int = 0
    shown: list = field(default_factory=list)
    ended: bool = False
    due: tuple | None = None
    last_number: int = 0


class Model:
    def __init__(self, case, result):
        self.case, self.result = case, result
        self.watermark, self.clock = (0 if case.clock else -inf), 0
        self.windows, self.out, self.late, self.seen = [], [], [], {}
        self.arrivals = count()

    def send(self, record):
        case, key = self.case, record[0]
        time = self.clock if case.clock else record[1]
        entry = (time, next(self.arrivals), record)
        windows = self.windows_for(key, time)
        if windows is None:
            self.late.append(record)
        for window in windows or []:
            window.records.append(entry)
            window.unshown += 1
            self.ask_trigger(window, time)
        self.seen[key] = self.seen.get(key, 0) + 1
        for window in [w for w in self.windows if (w.key, w.last_number) == (key, self.seen[key])]:
            self.expire(window)
        if not case.clock:
            self.pass_time(time - case.delay)

    def wait(self, ms):
        self.clock += ms
        if self.case.clock:
            self.pass_time(self.clock)
        ringing = [w for w in self.windows if w.due and w.due[1] == "processing" and w.due[0] <= self.clock]
        for window in sorted(ringing, key=lambda w: (w.due[0], w.end, w.last_number)):
            self.show(window, "late" if window.ended else "early")

    def end(self):
        self.pass_time(10**9)
        for window in sorted(self.windows, key=lambda w: w.last_number):
            if self.case.kind == "global" or 0 < window.last_number - self.seen[window.key] < self.case.second:
                self.expire(window)

    def windows_for(self, key, time):
        size, second = self.case.size, self.case.second
        match self.case.kind:
            case "global":
                return [self.find(key, -inf, inf)]
            case "count":
                number = self.seen.get(key, 0) + 1
                return [self.find(key, -inf, inf, n) for n in range(number, number + size) if n % second == 0]
            case "session":
                return self.session_for(key, time)
            case "tumbling":
                starts = [start for start in range(time - size + 1, time + 1) if (start - second) % size == 0]
            case "sliding":
                starts = [start for start in range(time - size + 1, time + 1) if start % second == 0]
        alive = [start for start in starts if self.watermark < start + size + self.case.lateness]
        return None if starts and not alive else [self.find(key, start, start + size) for start in alive]

    def find(self, key, start, end, last_number=0):
        for window in self.windows:
            if (window.key, window.end, window.last_number) == (key, end, last_number):
                return window
        self.windows.append(Window(key, start, end, ended=self.watermark >= end, last_number=last_number))
        return self.windows[-1]

    def session_for(self, key, time):
        reach = time + self.case.size
        parts = sorted(
            (w for w in self.windows if w.key == key and w.start < reach and time < w.end), key=lambda w: w.end
        )
        start, end = min([time] + [w.start for w in parts]), max([reach] + [w.end for w in parts])
        if self.watermark >= end + self.case.lateness:
            return None
        self.windows = [window for window in self.windows if window not in parts]
        merged = self.find(key, start, end)
        for part in parts:
            merged.records += part.records
            merged.unshown += part.unshown
            merged.shown += part.shown
            if part.due and (part.ended == merged.ended or not self.case.at_end):
                merged.due = min(part.due, merged.due or part.due)
        return [merged]

    def ask_trigger(self, window, time):
        rule = self.case.late if window.ended else self.case.early
        if rule and rule.kind == "count" and window.unshown >= rule.amount:
            self.show(window, "late" if window.ended else "early")
        elif rule and rule.kind != "count":
            kind = "event" if self.case.clock else rule.kind
            now = self.clock if kind == "processing" else max(time, self.watermark)
            due = ((now // rule.amount + 1) * rule.amount, kind)
            window.due = min(due, window.due or due)

    def pass_time(self, until):
        while True:
            events = [(w.end + self.case.lateness, 0, w.end, 0, w) for w in self.windows]
            events += [(w.end, 1, w.end, 0, w) for w in self.windows if not w.ended]
            events += [(w.due[0], 2, w.end, w.last_number, w) for w in self.windows if w.due and w.due[1] == "event"]
            time, what, _, _, window = min(events, key=lambda event: event[:4], default=(inf,) * 5)
            if time > until:
                break
            if what == 0:
                self.expire(window)
            elif what == 1:
                window.ended = True
                if self.case.at_end:
                    self.show(window, "on_time")
            else:
                self.show(window, "on_time" if time == window.end else "late" if window.ended else "early")
        self.watermark = max(self.watermark, until)

    def expire(self, window):
        if window.unshown or (self.case.at_end and not window.ended):
            self.show(window, "late" if window.ended else "on_time")
        self.windows.remove(window)

    def show(self, window, timing):
        window.due, window.unshown = None, 0
        if not window.records:
            return
        bounds = (window.start, window.end) if self.case.in_time else None
        row = (window.key, bounds, self.result([record for _, _, record in sorted(window.records)]), timing)
        self.out += [(*old, True) for old in window.shown] + [(*row, False)]
        if self.case.accumulation == "retracting":
            window.shown = [row]
        elif self.case.accumulation == "discarding":
            window.records = []
