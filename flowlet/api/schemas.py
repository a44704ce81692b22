"""What is known of a stream's records as the flow is built, and the steps that need to know it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from flowlet.core.errors import FlowError
from flowlet.core.extras import needs_extra
from flowlet.core.options import require_sync
from flowlet.core.records import field_names, no_such_field, require_path
from flowlet.core.selectors import Selector
from flowlet.core.source import Source
from flowlet.operators.outputs import LATE
from flowlet.plan.graph import Columnar, Node, Schema, Tap

if TYPE_CHECKING:
    from flowlet.frames.expressions import Kind


def reading(selector: Selector | None, what: str) -> Columnar:
    """For a step that passes its records on, and looks at them only through the selector."""
    if selector is None or selector.path:
        return Columnar("gladly", [] if selector is None else [selector.path], passes_on=True)
    return Columnar("if needed", passes_on=True, why_rows=f"{what} has a function")


def settle_schema(node: Node) -> None:
    """Refuses a field that the step's input cannot have, and notes what is known of its output."""
    arriving = _of_source(node.connector) if isinstance(node.connector, Source) else _of_inputs(node)
    for path in filter(None, node.columnar.paths):
        require_path(arriving.record_type, path)
        if arriving.columns is not None and path[0] not in arriving.columns:
            raise no_such_field(path[0], "the records", tuple(arriving.columns))
    if node.columnar.frames != "always" and node.columnar.passes_on:
        if node.columnar.frames == "never" and arriving.in_frames:
            arriving = arriving._replace(in_frames=False, record_type=None, lacking=_made_rows(node))
        node.schema = arriving


def evaluates(node: Node, kind: "Kind", unnamed: tuple[Any, ...], named: dict[str, Any]) -> None:
    arriving = _required(node)
    from flowlet.frames.expressions import Expressions
    from flowlet.frames.records import schema_of
    from flowlet.operators.frames import Evaluate

    expressions = Expressions(kind, unnamed, named)
    columns = arriving.columns if arriving.record_type is None else schema_of(arriving.record_type)
    result = None if columns is None else expressions.check(columns)
    reads = [()] if expressions.reads is None else [(name,) for name in expressions.reads]
    # Beside the rows of a type, a Concat may give frames that have more columns.
    is_certain = kind == "select" or not arriving.in_frames or arriving.columns is not None
    node.build = partial(Evaluate, record_type=arriving.record_type, expressions=expressions)
    node.columnar = Columnar("always", reads, passes_on=kind != "select")
    node.schema = Schema(in_frames=True, columns=result if is_certain else None, lacking="")


def maps_frames(node: Node, fn: Callable[[Any], Any]) -> None:
    require_sync(fn, "map_frame")
    record_type = _required(node).record_type
    from flowlet.frames.records import schema_of
    from flowlet.operators.frames import MapFrame

    if record_type is not None:
        schema_of(record_type)
    node.build = partial(MapFrame, record_type=record_type, fn=fn)
    node.columnar = Columnar("always")
    node.schema = Schema(in_frames=True, lacking="")


def _required(node: Node) -> Schema:
    with needs_extra("frames", node.kind):
        import polars  # noqa: F401
    if (schema := _of_inputs(node)).lacking:
        raise FlowError(f"{node.kind} works on columns, and nothing says which the stream has: {schema.lacking}")
    return schema


def _of_source(source: Source[Any]) -> Schema:
    in_frames, record_type = source.uses_frames, source.chunk_record_type
    if isinstance(record_type, type) and field_names(record_type) is not None:
        return Schema(record_type, in_frames, lacking="")
    return Schema(None, in_frames, lacking="") if in_frames and record_type is None else Schema(None, in_frames)


def _of_inputs(node: Node) -> Schema:
    schemas = list(map(_of_tap, node.inputs))
    if len(schemas) < 2:
        return schemas[0] if schemas else Schema()
    types = {schema.record_type for schema in schemas} - {None}
    lacking = next(filter(None, (schema.lacking for schema in schemas)), "")
    if len(types) > 1 and not lacking:
        lacking = f"step {node.name!r} joins records of several types. Put it before that step"
    record_type = types.pop() if len(types) == 1 and not lacking else None
    return Schema(record_type, any(schema.in_frames for schema in schemas), lacking=lacking)


def _of_tap(tap: Tap) -> Schema:
    node = tap.node
    if tap.port == LATE and node.kind in ("window", "in_time_order") and not (arriving := _of_inputs(node)).in_frames:
        return arriving
    if tap.has_frames and node.schema is not None:
        return node.schema
    return Schema(lacking=f"step {node.name or node.kind!r} makes new records. Put it before that step")


def _made_rows(node: Node) -> str:
    return f"step {node.name!r} makes rows, since {node.columnar.why_rows}. Put it before that step"
