"""python -m tests.simulation FIRST[-LAST] [--trace]"""

import sys
import time
import traceback
from collections import Counter

import click

from .simulator import SeedFailed, parse_seeds, simulate


@click.command()
@click.argument("seeds", type=parse_seeds)
@click.option("--trace", is_flag=True, help="Print every event, and a failure's traceback.")
@click.option("--counts", is_flag=True, help="Print how often each step, fault and crash came up.")
def main(seeds, trace, counts):
    began, failed, seen = time.perf_counter(), 0, Counter()
    for seed in seeds:
        failure = None
        try:
            world = simulate(seed)
        except SeedFailed as error:
            world, failure, failed = error.world, error, failed + 1
        seen += world.seen
        if trace:
            print(*world.story(), sep="\n")
        if failure is not None:
            print("".join(traceback.format_exception(failure)) if trace else failure, flush=True)
    for event, count in sorted(seen.items()) if counts else ():
        print(f"{count:10} {event}")
    print(f"{len(seeds) - failed} passed and {failed} failed in {time.perf_counter() - began:.1f} s")
    sys.exit(bool(failed))


main()
