"""Hunts for lost and doubled records. docs/internals/simulation.md says how to run it.

A life is the time from one start of the job to its stop or crash.

In one process (lives.py), a seed decides:

- the graph, from the steps that graph.py lists, and the confirmed sends of sends.py;
- for each start, the checkpoint mode, batch size, capacities, chaining, parallelism and cache size;
- which task runs next, and how long reads, calls and writes take;
- which writes to the store, sinks and calls fail, and which checkpoints time out;
- when the program asks for a checkpoint, a savepoint, or an `erase` of a key that no record has;
- how each life ends: with a stop, a return to a savepoint, or a crash at one of the `STAGES` in world.py;
- the downtime before the next life, which may be so long that every timer falls due.

A job with a remote (objects.py, homes.py) has it from its first life or a later one. Its limits are small, so that
parts, bases, collection and a full backlog all come up. A seed then also decides:

- whether a request is slow, is refused, hangs, loses its reply, or takes effect after its caller has given up or died;
- what changes between the pages of a listing, and where a delete stops halfway;
- whether the next life has the same directory, an empty one, or a copy of an older life's;
- whether a savepoint goes to a folder or a URL, and crashes at the `REMOTE_STAGES`;
- whether a life becomes a zombie: it freezes where it would have crashed, and wakes beside its successor at any time.

Besides the output, these are checked there:

- Nothing is published before its checkpoint is uploaded.
- No start lacks what an earlier owner confirms or acknowledges, even if that owner does so later.
- A download equals the uploaded store, entry for entry.
- A zombie with a successor ends by itself, and only a copy with a successor gets FencedError.

With several workers (cluster_lives.py), the real supervisor and workers run as simulated processes on the one loop.
A seed then also decides:

- the number of workers at each start, from one to five, and whether they can see the job's directory;
- whether sources and targets are divided, which workers have no splits, and which splits appear later;
- whether a call is slow, overtaken, repeated, or lost before or after its effect (calls.py);
- which workers crash or freeze, and when the supervisor does, also in the middle of a rescaling;
- whether a life ends with a crash, a stop, a drain, the end of the input, or a return to a savepoint.

These are checked in addition:

- No worker opens a split before a position that its last owner had acknowledged.
- A stop, a drain and a savepoint end without their timeouts, whatever the capacities.
- After a clean stop nothing is left between the workers, so their stores give a savepoint.

The order of records is checked for one key from one split. Late records are checked only behind a source that is not
divided, since with several readers a record can be on time that one reader would have found late.

These are not simulated: torn writes, real threads, obstore's own client, `file://` remotes, damaged objects, periodic
savepoints, sockets, Ray, metrics, reads of tables, and steps that come or go between starts.
"""
