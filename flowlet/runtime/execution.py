"""Builds the tasks, channels and readers of one run of a plan."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.core.counters import Counters
from flowlet.core.keys import groups_of_subtask
from flowlet.core.rejects import Rejects
from flowlet.core.share import Share
from flowlet.core.sizer import Sizer
from flowlet.operators.base import Context, Operator
from flowlet.operators.guard import Guard
from flowlet.operators.outputs import Outputs
from flowlet.plan.fills import Fill
from flowlet.plan.graph import RECEIVE
from flowlet.plan.planner import ChannelId, Edge, Place, Plan, Step, reader_channel_id
from flowlet.state.keyed import KeyedState
from flowlet.state.scope import Catalog, StateScope
from flowlet.store.base import Store

from .chained import Chained
from .channel import Channel, Signal
from .demand import Demand
from .environment import Environment
from .exchanges import Exchanges
from .incoming import Incoming
from .inputs import Inputs, InputsInTimeOrder
from .outgoing import Outgoing, limit_bytes
from .reader import Reader
from .routing import Router
from .scheduler import Waker
from .source_progress import SourceProgress
from .task import Task
from .upstream import Upstream

# A reader may run this many batches ahead of its task.
_READ_AHEAD_BATCHES = 1
# Partial results that wait for those of the other workers have the room of so many channels.
_WAITING_CHANNELS = 32
_ENDED = attrgetter("ended")


class Execution:
    """Owns the tasks, channels and readers of one run, wired as the plan says. It starts none of them."""

    def __init__(
        self, plan: Plan, environment: Environment, catalogs: Mapping[str, Catalog], store: Store | None
    ) -> None:
        self.plan = plan
        self.environment = environment
        self.catalogs = catalogs
        self.store = store
        self.scheduler = environment.scheduler()
        # Notified whenever a task comes to rest, or something happens that the job may be waiting for.
        self.conditions = Conditions()
        self.demand = Demand(self.conditions)
        self.share = plan.graph.share
        self.exchanges = Exchanges(self.share.worker, self.conditions)
        # One of several workers has finished only when all have come to their end.
        self.may_finish = self.share.workers == 1
        # The whole job has started, and records from before may still be on their way from other workers.
        self.awaits_peers = False
        self._reasons_to_rest: set[object] = set()
        self._standing_in = False
        # What checkpoints store of the fills, and the steps that wait for their rows.
        self.fills: list[Fill] = []
        self.unfilled: set[str] = set()
        self.tasks: list[Task] = []
        # One for each subtask of the sender.
        self.routers: dict[Edge, list[Router]] = {}
        self.channels: dict[ChannelId, Channel] = {}
        self.readers: dict[str, Reader] = {}
        # By step, one for each subtask.
        self.operators: dict[str, list[Operator]] = {name: [] for name in plan.steps}
        self._task_of: dict[Operator, Task] = {}
        self.shared: dict[str, Any] = {name: step.node.share() for name, step in plan.steps.items()}
        for head in plan.heads:
            for subtask in head.subtasks:
                self._add_task(head, subtask)
        for step in plan.steps.values():
            for edge in step.outputs:
                if edge.crosses:
                    self._add_exchange(edge)
                    continue
                for subtask, operator in enumerate(self.operators[step.name]):
                    self._connect(edge, subtask, operator)
        for step in plan.heads:
            if step.is_source and step.here:
                self._add_reader(step)

    @property
    def settled(self) -> bool:
        return not (self.unfilled or self._standing_in) and all(task.settled for task in self.tasks)

    @property
    def ended(self) -> bool:
        return all(map(_ENDED, self.tasks))  # It is asked whenever a task comes to rest.

    @property
    def finished(self) -> bool:
        return self.may_finish and self.ended

    @property
    def changed(self) -> bool:
        """Whether anything but an idle watermark has moved since the last snapshots."""
        readers = self.readers.values()
        moved = self.exchanges.changed or any(reader.progress.moved_splits for reader in readers)
        return moved or any(task.changed for task in self.tasks)

    @property
    def preloading(self) -> bool:
        readers = self.readers.values()
        return bool(self.unfilled) or any(reader.preload and not reader.progress.caught_up for reader in readers)

    def forget_fills(self) -> None:
        """Once their rows have arrived in every worker. Until then a restart must wait for them."""
        if self.fills:
            self.fills = []
            self.tasks[0].note_change()

    def task_of(self, operator: Operator) -> Task:
        return self._task_of[operator]

    def channels_into(self, step: str, subtask: int) -> list[Channel]:
        """A chained step has none."""
        task = self._task_of[operator := self.operators[step][subtask]]
        return task.inputs.channels if task.head is operator else []

    def inject_barriers(self, *, aligned: bool) -> None:
        """Behind all that the sources have read so far."""
        if self.unfilled:
            self.demand.make()  # A fill has no place among barriers, and may hold a channel.
        for task in self.tasks:
            task.inputs.barriers.expect(task.inputs.channels, aligned=aligned)
        for reader in self.readers.values():
            reader.channel.put_signal(Signal.BARRIER)
        for end in self.exchanges.incoming.values():
            end.channel.put_signal(Signal.BARRIER)

    def come_to_rest(self, wanted: bool, *, recovering: bool) -> None:
        """For a worker whose peers wait for the exchanges to be empty."""
        self.awaits_peers = recovering and self.share.workers > 1
        self._hold_alarms("orders", wanted)
        for end in self.exchanges.incoming.values():
            end.hurried = wanted
        self.conditions.notify()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Meanwhile no source is asked for more and no alarm rings, so it becomes settled."""
        for reader in self.readers.values():
            reader.pause()
        self._hold_alarms(reason := object(), True)
        try:
            yield
        finally:
            self._hold_alarms(reason, False)
            for reader in self.readers.values():
                reader.resume()

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """The caller changes state and emits in place of the tasks, so it is not settled meanwhile.

        After a failure the tasks stay paused, since their state may be half changed.
        """
        self.scheduler.pause()
        self._standing_in = True
        yield
        self._standing_in = False
        self.scheduler.resume()

    def _hold_alarms(self, reason: object, wanted: bool) -> None:
        self._reasons_to_rest.add(reason) if wanted else self._reasons_to_rest.discard(reason)
        for task in self.tasks:
            task.come_to_rest(bool(self._reasons_to_rest))

    def allow_finishing(self) -> None:
        self.may_finish = True
        self.conditions.notify()

    def _add_task(self, head: Step, subtask: int) -> None:
        environment = self.environment
        inputs = InputsInTimeOrder(self.share.worker) if head.node.in_time_order else Inputs()
        task = Task(self.scheduler, environment.clock, environment.batch_size, self.conditions.notify, inputs)
        self.tasks.append(task)
        for step in head.chain:
            operator = step.node.build(self._context(step, subtask, task))
            task.add(operator)
            self.operators[step.name].append(operator)
            self._task_of[operator] = task

    def _context(self, step: Step, subtask: int, task: Task) -> Context:
        environment = self.environment
        counters = environment.counters.setdefault((step.name, subtask), Counters())
        rejects = environment.rejects.setdefault(step.name, Rejects(environment.clock))
        outputs = Outputs(counters)
        log = environment.log.for_step(step.name)
        groups = groups_of_subtask(subtask, step.parallelism)
        return Context(
            step=step.name,
            subtask=subtask,
            outputs=outputs,
            guard=Guard(step.name, step.node.on_error, outputs, counters, rejects, log, self.plan.graph.log_records),
            state=KeyedState(StateScope(self.catalogs[step.name], groups, environment.clock, self.store)),
            counters=counters,
            clock=task.processing_clock,
            log=log,
            host=task,
            sources=Upstream(task, self.readers),
            batch_size=environment.batch_size,
            new_sizer=environment.new_sizer,
            watermarks_wanted=step.watermarks_wanted,
            takes_frames=step.frames.taken,
            shared=self.shared[step.name],
            strict=environment.strict,
            preview=self.plan.graph.preview,
        )

    def _connect(self, edge: Edge, subtask: int, sender: Operator) -> None:
        receivers = self.operators[edge.receiver.name]
        if edge.chained:
            fused = receivers[subtask]
            sender.outputs.chain(edge.tap.port, Chained(fused, self._task_of[sender]), fused.outputs)
            return
        # An exchange has its buffer in its packets. Records that queued behind it would only leave the CPU's cache.
        capacity = self._read_ahead if edge.sender.node.kind == RECEIVE else self.environment.capacity
        sizer = self.environment.new_sizer()
        names = [edge.channel_id(subtask, target) for target in edge.targets(subtask)]
        place = self.share.worker, subtask
        self._route(edge, sender, [self._add_channel(name, capacity, sizer, edge, place) for name in names])

    def _add_exchange(self, edge: Edge) -> None:
        """Records that stay in their worker take a plain channel."""
        environment, here, step = self.environment, self.share.worker, edge.sender.name
        receivers, demand = range(edge.receiver.node.workers), self.demand.make if self.store else None
        limit = limit_bytes(environment.capacity_bytes, len(receivers))
        waiting = environment.capacity * _WAITING_CHANNELS if edge.receiver.node.in_time_order else 0
        channels: dict[int, Channel | Outgoing] = {}
        for peer in range(edge.sender.node.workers) if edge.receiver.here else ():
            capacity = waiting if waiting and peer == here else self._read_ahead
            channel = self._add_channel(edge.channel_id(peer, 0), capacity, environment.new_sizer(), edge, (peer, 0))
            if peer == here:
                channels[here] = channel
            else:
                incoming = Incoming(channel, here, limit, Waker(self.scheduler), self.conditions, demand)
                self.exchanges.incoming[step, peer] = incoming
        for sender in self.operators[step]:
            for peer in (peer for peer in receivers if peer != here):
                end = Outgoing(step, environment.capacity, limit, demand, self.conditions.notify)
                channels[peer] = self.exchanges.outgoing[step, peer] = end
            self._route(edge, sender, [channels[peer] for peer in receivers])

    def _route(self, edge: Edge, sender: Operator, channels: Sequence[Channel | Outgoing]) -> None:
        task = self._task_of[sender]
        for channel in channels:
            channel.wake_senders.append(task.wake)
            if isinstance(channel, Channel):
                self._receiver_of(channel.id).senders.add(task)
        task.outputs += channels
        self.routers.setdefault(edge, []).append(router := Router(edge, channels, self.environment.random))
        sender.outputs.connect(edge.tap.port, router)

    def _add_channel(
        self, name: ChannelId, capacity: int, sizer: Sizer, edge: Edge | None = None, sender: Place = (0, 0)
    ) -> Channel:
        gates_watermark = edge is None or edge.tap.gates_watermark
        channel = self.channels[name] = Channel(name, capacity, self.environment.batch_size, gates_watermark, sizer)
        receiver = self._receiver_of(name)
        receiver.inputs.channels.append(channel)
        channel.wake_receiver = receiver.wake
        if edge is not None:
            receiver.inputs.origins[channel] = edge.sender.time_origins[sender]
        return channel

    def _receiver_of(self, name: ChannelId) -> Task:
        return self._task_of[self.operators[name.receiver][name.receiver_subtask]]

    @property
    def _read_ahead(self) -> int:
        return min(self.environment.capacity, _READ_AHEAD_BATCHES * self.environment.batch_size)

    def _add_reader(self, step: Step) -> None:
        self._add_channel(reader_channel_id(step.name), self._read_ahead, self.environment.new_sizer())
        task = self._task_of[self.operators[step.name][0]]
        share = self.share if step.node.workers > 1 else Share()
        # Without checkpoints a source commits as it reads. With them it waits for one, which a preview never takes.
        checkpointing, columns = self.store is not None or self.plan.graph.preview, step.frames.columns
        demand = partial(self.demand.make, step.name)
        progress = SourceProgress(task, share, columns, checkpointing, demand, self.conditions.notify)
        self.readers[step.name] = Reader(step, task, self.scheduler, progress, self.conditions)
