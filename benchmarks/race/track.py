"""One contestant's turn at one job: its input, its process, and what is measured or checked."""

import os
from contextlib import ExitStack, closing, contextmanager

from benchmarks.bids import bids_file, dealt
from benchmarks.nexmark.events import events_file
from benchmarks.race.answers import difference
from benchmarks.race.contestants import CONTESTANTS, NEXMARK
from benchmarks.race.runner import JobFailed, Runner
from benchmarks.race.topics import Topics

SCALE = float(os.environ.get("SCALE", "1"))
# Fifteen seconds of event time: some windows close by the watermark, and the rest at the end of the input.
CHECKED_EVENTS = 150_000
# A job on this share of the input stands for the cost of starting one, and for a JVM of compiling its code.
START_UP_SHARE = 0.2


def scaled(count):
    return round(count * SCALE)


def input_file(job, count, files=None):
    path = events_file(count) if job in NEXMARK else bids_file(count)
    return path if files is None else dealt(path, files)


def sizes(contestant, job):
    events = scaled(contestant.events[job])
    return (events, round(events * START_UP_SHARE)) if contestant.discounts_start_up else (events,)


class Track(ExitStack):
    def __init__(self):
        super().__init__()
        self._topics = Topics(self)
        self._jvms = {}
        self._warm = set()

    def check(self, contestant, job):
        events = scaled(CHECKED_EVENTS)
        path, source = str(input_file(job, events)), str(input_file(job, events, contestant.files))
        if contestant.kafka:
            source = self._topics.of(job, events, close_windows=contestant.environment == "quix")
        with self._runner(contestant, job) as runner:
            rows = runner.run(job, source, keep_rows=True)["rows"]
        return {"failure": difference(job, path, rows, in_order=contestant.files is None)}

    def time(self, contestant, job):
        events, *fewer = sizes(contestant, job)
        source = self._topic(job, events) if contestant.kafka else str(input_file(job, events, contestant.files))
        with self._runner(contestant, job) as runner:
            if not contestant.discounts_start_up:
                return {**runner.run(job, source), "events": events}
            small_source = str(input_file(job, *fewer, contestant.files))
            if contestant.jvm and (runner, job) not in self._warm:
                self._warm.add((runner, job))
                runner.run(job, small_source)
            large, small = runner.run(job, source), runner.run(job, small_source)
        seconds = {name: large[name] - small[name] for name in ("cpu_seconds", "wall_seconds")}
        if min(seconds.values()) <= 0:
            raise JobFailed("the larger input took no longer than the smaller: raise SCALE")
        return {**large, **seconds, "events": events - fewer[0], "start_up_cpu_seconds": small["cpu_seconds"]}

    def _topic(self, job, events):
        """Both read the same topic, and the slower stops early."""
        whole = scaled(CONTESTANTS["flowlet-kafka"].events[job])
        return {**self._topics.of(job, whole), "messages": events}

    @contextmanager
    def _runner(self, contestant, job):
        module = contestant.module_for(job)
        if not contestant.jvm:
            with closing(Runner(contestant.environment, module)) as runner:
                yield runner
            return
        if module not in self._jvms:
            self._jvms[module] = self.enter_context(closing(Runner(contestant.environment, module)))
        try:
            yield self._jvms[module]
        except JobFailed:
            self._jvms.pop(module).close()
            raise
