from benchmarks import flows
from benchmarks.nexmark import queries
from flowlet.connectors.files import JsonLinesSource
from flowlet.core.heap import tune_collector


def run(job, path, rows):
    tune_collector()
    _, checkpoints = flows.run(*queries.job(job, JsonLinesSource(path), rows))
    return checkpoints
