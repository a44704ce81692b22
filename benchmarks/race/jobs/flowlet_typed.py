from benchmarks import typed
from flowlet.core.heap import tune_collector


def run(job, path, rows):
    tune_collector()
    _, checkpoints = typed.run(job, path, rows)
    return checkpoints
