"""Sources that one worker reads, for test_processes.py. All workers must judge their changes alike."""

from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import Concat
from tests.rewinding.parts import BY_SECOND, Archive, Live, Log, events, tens


def source_of(shape):
    old, middle = Archive(events(0, 20), ends=True), Log(events(20, 40), ends=True)
    return {
        "both": Concat(old, middle),
        "middle": middle,
        "middle and live": Concat(middle, Live(events(40, 65))),
        "later": Concat(Log(events(100, 125)), Live()),
        "old and later": Concat(old, Concat(Log(events(100, 125)), Live())),
    }[shape]


def build(folder, shape):
    flow = Flow("rewinding")
    keyed = flow.source(source_of(shape), name="in", time=BY_SECOND).key_by(1)
    tens(keyed.stateful_map(lambda _, event: (1, event), name="kept"), JsonLinesSink(folder / "out.jsonl"))
    flow.source(Log(), name="open").for_each(print)
    return flow
