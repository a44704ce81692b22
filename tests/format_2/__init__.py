"""What jobs have stored in format 2, and their programs. Every release has to resume all of it.

Each module in `NAMES` has a `Program`, and `stored/NAME.tar.xz` is the folder that a SIGKILL of that program left: its
state, its inputs and what its sinks had published. `expected.txt` in there is the result of a run that never stopped.

`python -m tests.format_2` wrote the archives, once. Neither they nor the programs may change, and `records.py` may not
move, since pickles name it.
"""

NAMES = (
    "steps",
    "values",
    "service",
    "changed",
    "sketches",
    "files",
    "followed",
    "frames",
    "remote",
    "workers",
    "workers_followed",
    "workers_remote",
    "workers_savepoint",
)
