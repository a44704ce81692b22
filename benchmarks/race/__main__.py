"""Runs the parts of the race that the environment chooses."""

import os
import signal
import time
from pathlib import Path

import click

from benchmarks.harness import ROUNDS, machine
from benchmarks.race import results
from benchmarks.race.chart import draw
from benchmarks.race.contestants import CONTESTANTS, NEXMARK, WORKLOADS
from benchmarks.race.environments import python_of
from benchmarks.race.first_output import seconds_to_first_output
from benchmarks.race.runner import ROOT, JobFailed
from benchmarks.race.tables import show_tables
from benchmarks.race.track import Track, input_file, sizes
from benchmarks.service import race as service
from flowlet.core.heap import tune_collector

PARTS = ("prepare", "check", "workloads", "nexmark", "start", "service")
RUN = {"run": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "machine": machine().strip()}
STARTS_PER_ROUND = 3


def chosen(variable, known):
    wanted = os.environ.get(variable, ",".join(known)).split(",")
    if unknown := set(wanted) - set(known):
        raise click.UsageError(
            f"{variable} has no {', '.join(map(repr, sorted(unknown)))}: choose from {', '.join(known)}"
        )
    return [name for name in known if name in wanted]


def turns(names, jobs, backwards=False):
    """Each job's contestants follow one another, so that they meet the same machine."""
    return [(name, job) for job in jobs for name in names[:: -1 if backwards else 1] if job in CONTESTANTS[name].events]


def record(kind, measure, name, job, **fields):
    try:
        outcome = measure(CONTESTANTS[name], job)
    except JobFailed as error:
        outcome = {"failure": str(error)}
    results.append({**RUN, "kind": kind, "contestant": name, "job": job, **fields, **outcome})
    speed = f"{results.speed(outcome):,.0f} a second, in {outcome['cpu_seconds']:.1f} s" if "events" in outcome else ""
    print(f"{time.strftime('%X')} {kind} {job} {name}: {outcome.get('failure') or speed or 'right'}", flush=True)
    return not outcome.get("failure")


def race(parts, names, jobs):
    timed = [job for job in jobs if ("nexmark" if job in NEXMARK else "workloads") in parts]
    for name, job in turns(names, jobs if "prepare" in parts else timed):
        python_of(CONTESTANTS[name].environment)
        for count in sizes(CONTESTANTS[name], job):
            input_file(job, count, CONTESTANTS[name].files)
    if "check" in parts:
        with Track() as track:
            for name, job in turns([name for name in names if name != "tenth"], jobs):
                record("check", track.check, name, job)
    # What has failed its last check, or an earlier round, is shown as failed and gets no more turns.
    checks = results.Results()
    failed = {turn for turn in turns(names, timed) if checks.failure(*turn, kinds=["check"])}
    with Track() as track:
        for number in range(ROUNDS):
            for turn in turns(names, timed, backwards=number % 2):
                if turn not in failed and not record("timing", track.time, *turn, round=number):
                    failed.add(turn)
    if "start" in parts:
        for _ in range(STARTS_PER_ROUND * ROUNDS):
            results.append({**RUN, "kind": "start", "contestant": "flowlet", "wall_seconds": seconds_to_first_output()})


@click.group(invoke_without_command=True)
@click.pass_context
def main(context):
    """Races flowlet against its peers, and prints the tables. These variables choose what runs; lists have commas.

    \b
    PARTS        prepare (installs, inputs), check (whole rows), workloads, nexmark, start (first output), service
    CONTESTANTS  flowlet, typed, plain, tenth (flowlet on a tenth of the input), bytewax, flink-sql, pyflink,
                 workers, flink-sql-1, flink-sql-2, bytewax-2, flowlet-kafka, quix. A peer brings flowlet with it
    WORKLOADS    etl, keyed, tumbling, sliding, session, q0 to q8, q11
    ROUNDS       3 unless given
    SCALE        multiplies the size of every input
    RESULTS      the file that each measurement is appended to
    """
    if context.invoked_subcommand is None:
        wanted = chosen("CONTESTANTS", CONTESTANTS)
        names = [name for name in CONTESTANTS if any(name in (each, *CONTESTANTS[each].baselines) for each in wanted)]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        tune_collector()  # Every contestant's process takes over these thresholds.
        race(parts := chosen("PARTS", PARTS), names, chosen("WORKLOADS", (*WORKLOADS, *NEXMARK)))
        show_tables(results.Results())
        if "service" in parts:
            service.race()


@main.command()
def tables():
    """Prints the tables from the stored measurements."""
    show_tables(results.Results())


@main.command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path), default=ROOT / "docs/pictures/race.svg")
def chart(path):
    """Draws the stored measurements to PATH, or to docs/pictures/race.svg."""
    path.write_text(draw(results.Results()))


main()
