"""The jobs of each contestant, which run in its own environment.

Each module has `run(job, source, rows)`, which returns the number of completed checkpoints. `source` is a file's path
or a topic's description. Unless `rows` is None, the job appends every whole row to it.
"""
