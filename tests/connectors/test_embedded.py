from io import StringIO

from flowlet.connectors.app import Feed, Inbox
from flowlet.connectors.memory import Concat, IterableSource, ListSink, PrintSink


def test_what_only_the_surrounding_program_can_reach_is_embedded():
    nested = Concat(IterableSource([]), Concat(IterableSource([]), Inbox()))
    assert all(each.embedded for each in (Inbox(), Feed(), ListSink(), PrintSink(file=StringIO()), nested))
    assert not any(each.embedded for each in (PrintSink(), Concat(IterableSource([]), IterableSource([]))))
