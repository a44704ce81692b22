from benchmarks import flows
from flowlet.core.heap import tune_collector


def run(job, path, rows):
    tune_collector()
    _, checkpoints = getattr(flows, job)(path, rows)
    return checkpoints
