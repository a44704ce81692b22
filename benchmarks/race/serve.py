"""A contestant's process: it imports one module of `jobs`, and runs a job for each line of its input."""

import gc
import json
import os
import select
import signal
import sys
import threading
import traceback
from importlib import import_module
from textwrap import shorten


def end_with_the_race():
    """However the race ends, it closes our input. A JVM must not outlive it."""
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    hangup.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


def main(module, *collector_thresholds):
    threading.Thread(target=end_with_the_race, daemon=True).start()
    # Whatever a job prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run = import_module(f"benchmarks.race.jobs.{module}").run
    gc.freeze()
    gc.set_threshold(*map(int, collector_thresholds))
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        job, source, keep_rows = json.loads(line)
        rows = [] if keep_rows else None
        try:
            reply = {"checkpoints": run(job, source, rows), "rows": rows}
        except Exception as error:
            traceback.print_exc()
            causes = [line for line in str(error).splitlines() if line.startswith("Caused by")]  # Java's innermost.
            cause = (causes or traceback.format_exception_only(error))[-1].removeprefix("Caused by: ")
            reply = {"failure": shorten(cause, 170)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
