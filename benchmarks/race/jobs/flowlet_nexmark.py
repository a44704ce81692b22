from benchmarks import flows
from benchmarks.nexmark import queries
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSource
from flowlet.core.heap import tune_collector


class Counted(flows.PairTotals):
    async def write(self, records):
        self.count += len(records)
        if self.rows is not None:
            self.rows += records


def run(job, path, rows):
    tune_collector()
    flow = Flow(job)
    events = flow.source(JsonLinesSource(path), time=queries.TIME)
    _, checkpoints = flows.run(flow, getattr(queries, job)(events), Counted(rows))
    return checkpoints
