"""Stream processing with event time, keyed state, backpressure and exactly-once output, in one asyncio process."""

from flowlet import agg, triggers, windows
from flowlet.api.flow import Flow
from flowlet.api.keyed import KeyedStream
from flowlet.api.resource import Resource
from flowlet.api.stream import Stream
from flowlet.api.table import Table
from flowlet.api.windowed import WindowedStream
from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.options import Checkpoints, Savepoints
from flowlet.core.errors import (
    CheckpointError,
    ConnectorError,
    FencedError,
    FlowError,
    FlowletError,
    JobError,
    MarkerError,
    StateError,
    StepError,
)
from flowlet.core.event_time import EventTime, IngestionTime
from flowlet.core.log import connector_log
from flowlet.core.process import ListState, ProcessContext, SideOutput, Timer, ValueState
from flowlet.core.results import Change, ErrorInfo, Failure, Row, WindowResult
from flowlet.core.retry import Retry
from flowlet.core.selectors import field
from flowlet.core.sink import Sink, SinkContext, Transaction, TransactionalSink
from flowlet.core.source import Chunk, Source, SourceContext
from flowlet.core.status import Finding, JobStatus
from flowlet.core.threads import run_blocking
from flowlet.core.ttl import TTL
from flowlet.job.job import Job
from flowlet.job.restart import Restart
from flowlet.job.views import TableView

__all__ = [
    "TTL",
    "Change",
    "CheckpointError",
    "CheckpointInfo",
    "Checkpoints",
    "Chunk",
    "ConnectorError",
    "ErrorInfo",
    "EventTime",
    "Failure",
    "FencedError",
    "Finding",
    "Flow",
    "FlowError",
    "FlowletError",
    "IngestionTime",
    "Job",
    "JobError",
    "JobStatus",
    "KeyedStream",
    "ListState",
    "MarkerError",
    "ProcessContext",
    "Resource",
    "Restart",
    "Retry",
    "Row",
    "Savepoints",
    "SideOutput",
    "Sink",
    "SinkContext",
    "Source",
    "SourceContext",
    "StateError",
    "StepError",
    "Stream",
    "Table",
    "TableView",
    "Timer",
    "Transaction",
    "TransactionalSink",
    "ValueState",
    "WindowResult",
    "WindowedStream",
    "agg",
    "connector_log",
    "field",
    "run_blocking",
    "triggers",
    "windows",
]
