from benchmarks import flows
from flowlet.cli.worker import tune_collector


def run(job, path, rows):
    tune_collector()
    _, checkpoints = getattr(flows, job)(path, rows)
    return checkpoints
