from flowlet import Flow
from flowlet.connectors.pulsar import PulsarSink, PulsarSource


def flow(url: str, admin_url: str, source: str, target: str):
    flow = Flow("pulsar")
    numbers = flow.source(PulsarSource(url, source, subscription="doubled", admin_url=admin_url, bounded=True))
    numbers.map(lambda number: number * 2).sink(PulsarSink(url, target, admin_url=admin_url), name="out")
    return flow
