"""The logical graph: steps, and the streams between them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal, NamedTuple, Protocol, get_args

from flowlet.agg.aggregation import Aggregation
from flowlet.core.errors import FlowError
from flowlet.core.event_time import EventTime, IngestionTime
from flowlet.core.retry import Retry
from flowlet.core.selectors import Path
from flowlet.core.share import Share
from flowlet.core.sink import Sink, TransactionalSink
from flowlet.core.source import Source
from flowlet.operators.base import Context, Operator
from flowlet.operators.guard import OnError
from flowlet.operators.outputs import DEAD_LETTERS, LATE
from flowlet.operators.stateless import Forward

Chain = Literal["always", "head", "never"]
CHAIN_CHOICES = get_args(Chain)
Build = Callable[[Context], Operator]

# How a step runs in every worker: on a share of the keys, or on whatever is there.
Divided = Literal["by key", "in place"]
# The kinds of the two steps of an exchange.
SEND, RECEIVE = "send", "receive"

# For `process` also by the name of a value, list or map.
Migrate = Callable[[Any], Any] | dict[str, Callable[[Any], Any]]

# "keep keys" is forward routing of a keyed stream: it goes by key only if the parallelism changes.
Routing = Literal["forward", "keep keys", "key", "partition", "shuffle", "rebalance", "rescale", "broadcast"]


class Tap(NamedTuple):
    """One output of a step, as the input of another."""

    node: "Node"
    port: str
    routing: Routing = "forward"
    # Which of the receiver's logical inputs this is, such as the left or right side of a join.
    side: int = 0
    # False for broadcast and lookup inputs, whose watermarks the receiver ignores.
    gates_watermark: bool = True

    @property
    def keyed(self) -> bool:
        return self.routing in ("key", "keep keys")

    @property
    def has_frames(self) -> bool:
        """Whether it has them when its step emits some."""
        return self.port not in (LATE, DEAD_LETTERS)


class Columnar(NamedTuple):
    """What a step does with frames and their columns."""

    # "always" makes them of rows. "if needed" makes rows for a function, and keeps the frame if a later step needs it.
    frames: Literal["always", "gladly", "if needed", "never"] = "never"
    # The fields that it reads. An empty path is the whole record.
    paths: Sequence[Path] = ((),)
    # Whether its output has the fields of its input.
    passes_on: bool = False
    why_rows: str = "it takes one record at a time"


PASSING = Columnar("gladly", (), passes_on=True)


class Schema(NamedTuple):
    """What is known of a stream's records before any has come."""

    # Of those that are not in frames.
    record_type: type | None = None
    in_frames: bool = False
    # A Polars Schema.
    columns: Any = None
    # What to do about it, if some records are neither in frames nor of a known type.
    lacking: str = "give its source a type="


class Combined(NamedTuple):
    """How a step after an exchange can take partial results in place of records."""

    build_sender: Build
    build_receiver: Build
    in_time_order: bool


@dataclass(eq=False)
class Node:
    kind: str
    build: Build = Forward
    inputs: list[Tap] = field(default_factory=list, repr=False)
    name: str = ""
    named: bool = False
    # None takes the parallelism of a forward input.
    parallelism: int | None = None
    # For a step that only deals records out (a source, `key_by`): the default parallelism of those it feeds.
    deals_to: int | None = None
    chain: Chain = "always"
    on_error: OnError = "fail"
    # Operators with state, alarms or child tasks are driven by the task loop, so they come first in a chain.
    heads_chain: bool = False
    # Whether it keeps state under its records' keys, and for a table whether its changes have an event time.
    keyed_state: bool = False
    timed: bool = False
    # Whether it acts on its input's watermarks, and whether it ignores them to make its own.
    uses_watermarks: bool = False
    makes_watermarks: bool = False
    # Whether a flow may end in it: a sink or a table.
    terminal: bool = False
    keeps_table: bool = False
    # JSON that must stay the same for the step's stored state to keep its meaning.
    definition: dict[str, Any] = field(default_factory=dict)
    # The arguments of its own kind, by the names that the user knows. They are only shown, and never stored.
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    # For a step that stores accumulators, so that they can be converted when it changes.
    aggregator: Aggregation | None = None
    # Makes the object that all subtasks of one run find as `Context.shared`.
    share: Callable[[], Any] = lambda: None
    connector: Source[Any] | Sink[Any] | TransactionalSink[Any] | None = None
    retry: Retry | None = None
    migrate: Migrate | None = None
    time: EventTime[Any] | IngestionTime | None = None
    preload: bool = False
    combined: Combined | None = None
    columnar: Columnar = Columnar()  # noqa: RUF009
    schema: Schema | None = None
    # For a `receive`, whether it merges the workers' records by time.
    in_time_order: bool = False
    # For a `send` of partial results, JSON that must stay the same while some are on their way.
    sends: Any = None
    # It runs in the first so many workers: one, or all.
    workers: int = 1


class Graph:
    def __init__(self, name: str, on_error: OnError = "fail", log_records: bool = True) -> None:
        self.name = name
        # For the steps that are given none.
        self.on_error = on_error
        self.log_records = log_records
        self.nodes: list[Node] = []
        self._by_name: dict[str, Node] = {}
        self._kinds: Counter[str] = Counter()
        # Where the failures of all steps meet, once the flow has asked for them.
        self.dead_letters: Node | None = None
        # Entered in order before any connector opens, and left after all have closed.
        self.resources: list[Callable[[], AbstractAsyncContextManager[Any]]] = []
        # The users' own metrics, which belong to a higher layer.
        self.instruments: list[Any] = []
        self.share = Share()
        # It runs for `collect`, which must leave no trace, and has left out the consumers of other outputs.
        self.preview = False

    def copy(self) -> "Graph":
        """A graph whose nodes can be changed without changing these."""
        graph = Graph(self.name, log_records=self.log_records)
        copies = {node: replace(node) for node in self.nodes}
        for node in copies.values():
            node.inputs = [tap._replace(node=copies.get(tap.node, tap.node)) for tap in node.inputs]
            graph.add(node)
        graph.dead_letters = self.dead_letters and copies[self.dead_letters]
        graph.resources = self.resources.copy()
        graph.instruments = self.instruments
        return graph

    def default_name(self, kind: str) -> str:
        """The kind and its rank, or the next rank that is free."""
        names = (f"{kind}-{number}" for number in count(self._kinds[kind] + 1))
        return next(name for name in names if name not in self._by_name)

    def add(self, node: Node) -> Node:
        if other := self._by_name.get(node.name):
            if other.named:
                raise FlowError(f"two steps are named {node.name!r}: give each a name of its own")
            other.name = self.default_name(other.kind)
            self._by_name[other.name] = other
        self._by_name[node.name] = node
        self._kinds[node.kind] += 1
        self.nodes.append(node)
        return node


class Described(Protocol):
    """A Flow, as the layers below it know it."""

    _graph: Graph


def graph_of(flow: Described) -> Graph:
    return flow._graph
