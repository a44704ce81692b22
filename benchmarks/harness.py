"""Measuring on a noisy machine: contestants take turns, and only ratios within one round are compared."""

import multiprocessing
import os
import platform
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CACHE = Path(__file__).parent.parent / ".cache" / "benchmarks"
ROUNDS = int(os.environ.get("ROUNDS", "3"))
# Ten times the input may take this many times the CPU, since more state fits the CPU's cache less well.
MOST_GROWTH = 15


@dataclass
class Measurement:
    answer: Any
    cpu_seconds: float
    wall_seconds: float
    peak_mb: float


def memory_mb(field="VmHWM", process="self"):
    """A line of the process's status: VmHWM is the peak resident size, and RssAnon the heap without mapped files."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


@contextmanager
def heap_samples(every=0.05):
    """From a thread, which also sees the heap in the middle of a transaction."""
    samples, done = [memory_mb("RssAnon")], threading.Event()

    def sample():
        while not done.wait(every):
            samples.append(memory_mb("RssAnon"))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _timed(fn, args):
    cpu, wall = time.process_time(), time.perf_counter()
    answer = fn(*args)
    return Measurement(answer, time.process_time() - cpu, time.perf_counter() - wall, memory_mb())


def measure(fn, *args):
    """Calls a module-level function in a fresh process. Importing its module is not timed."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, fn, args).result()


def in_turns(contestants, rounds=ROUNDS, run=measure):
    """`{name: arguments}` gives `{name: [what `run` makes of them in each round]}`, by default a Measurement."""
    measured = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            measured[name].append(run(*contestants[name]))
    return measured


def less_the_start(timed, size):
    """`timed(size)` gives an answer and its seconds. A tiny run's are taken off, or they would hide the growth."""
    # The first run pays for the imports.
    _, (_, fixed), (answer, seconds) = (timed(each) for each in (10, 10, size))
    return answer, seconds - fixed


def speed_ratio(ours, theirs, seconds="cpu_seconds"):
    """How many times as fast `ours` was: the median over the rounds."""
    return statistics.median(getattr(b, seconds) / getattr(a, seconds) for a, b in zip(ours, theirs))


def median(measurements, field):
    return statistics.median(getattr(measurement, field) for measurement in measurements)


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def require_same_answer(what, measured):
    answers = {name: [each.answer for each in runs] for name, runs in measured.items()}
    first = next(iter(answers.values()))[0]
    if any(answer != first for runs in answers.values() for answer in runs):
        raise SystemExit(f"{what}: the answers differ: {answers}")


def verdict(met):
    """A miss is shown, but does not fail the run: one noisy round can cause it."""
    return "met" if met else "MISSED"


def show(title, columns, rows):
    # Not at the top: the peers import this module too, and their environments lack rich.
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, title=title, title_justify="left", box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=140, markup=False).print(table)


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {os.cpu_count()} cores, {platform.python_implementation()} {platform.python_version()}\n"
