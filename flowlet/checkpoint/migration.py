"""Converts a step's stored values with its `migrate`, before the job starts.

The converted entries are written beside the old ones, under a new step id and in bounded transactions. The next
checkpoint names the new id and deletes the old entries, so a crash before it leaves the old state whole.
"""

from collections.abc import Iterator
from typing import Any

from flowlet.agg.reduce import Reduce, private_copy
from flowlet.core.clock import Clock
from flowlet.core.errors import StateError, StepError
from flowlet.core.log import Log
from flowlet.core.pace import run_paced
from flowlet.operators.stored_values import Convert, shape_of
from flowlet.plan.graph import Node
from flowlet.state import codec
from flowlet.state.classes import ChangedClassError, for_migration
from flowlet.state.scope import Catalog
from flowlet.store import addresses
from flowlet.store.base import Changes

from .fills import send_rows_again
from .manifest import read_manifest
from .writer import CheckpointWriter

_BYTES_PER_TRANSACTION = 8 << 20
_ENTRIES_PER_TRANSACTION = 20_000
_NAMELESS = ("<lambda>", "partial")
_NONE_WHEN_EMPTY = ("Sum", "Min", "Max")

# By the name of the state that each converts, or None for all of the step's.
Functions = dict[str | None, Convert]
Done = list[list[str | None]]


async def migrate(writer: CheckpointWriter, clock: Clock, log: Log) -> None:
    """A function acts once on each state. The manifest keeps its name for good, so a rollback does not repeat it."""
    await _clear_leftovers(writer)
    manifest = writer.manifest
    history = manifest["migrations"] = {
        step: done for step, done in manifest["migrations"].items() if step in manifest["steps"]
    }
    for node in (step.node for step in writer.plan.steps.values() if step.node.migrate is not None):
        done, step_log = history.setdefault(node.name, []), log.for_step(node.name)
        functions = _functions_of(node)
        new = {state: fn for state, fn in functions.items() if not _has_acted(fn, state, done)}
        # A step that starts empty has nothing to convert, now or later.
        if node.name in manifest["steps"]:
            _warn_of_surprises(functions, new, writer.catalogs[node.name], step_log)
            if new:
                await _migrate_step(writer, node, done, clock)
                step_log.info("converted its state with %s", ", ".join(map(_name_of, new.values())))
        done += [[state, _name_of(fn)] for state, fn in new.items()]


def _functions_of(node: Node) -> Functions:
    assert node.migrate is not None
    return dict(node.migrate.items()) if isinstance(node.migrate, dict) else {None: node.migrate}


def _name_of(fn: Convert) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _has_acted(fn: Convert, state: str | None, done: Done) -> bool:
    return [state, _name_of(fn)] in done or [None, _name_of(fn)] in done


def _state_in(table: str) -> str:
    return table.split(" ", 1)[-1]


def _warn_of_surprises(functions: Functions, new: Functions, catalog: Catalog, log: Log) -> None:
    for state, fn in functions.items():
        if state not in new and _name_of(fn) in _NAMELESS:
            log.warning(
                "did not run migrate, because a function called %s has converted this state before. "
                "If this is a new migration, make it a function with a name of its own",
                _name_of(fn),
            )
        elif state in new and state not in (None, *(_state_in(table) for table, _ in catalog.tables)):
            log.warning("has no state called %r for migrate to convert", state)


async def _clear_leftovers(writer: CheckpointWriter) -> None:
    """Of a migration that no checkpoint followed. Its step id will be given out again."""
    unused = addresses.steps_from(read_manifest(writer.store)["next_step_id"])
    if writer.store.page(unused, 1):
        changes = Changes()
        changes.clear(unused)
        await writer.store.write(changes)


async def _migrate_step(writer: CheckpointWriter, node: Node, done: Done, clock: Clock) -> None:
    catalog, new_id = writer.catalogs[node.name], writer.manifest["next_step_id"]
    old_prefix, new_prefix = addresses.step(catalog.step_id), addresses.step(new_id)
    entries = writer.store.scan(addresses.span_of(old_prefix), page_size=16)
    converters = [_converter(node, *table, done) for table in catalog.tables]

    def fill(changes: Changes) -> Iterator[None]:
        for address, data in entries:
            rest = address.removeprefix(old_prefix)
            keyed = rest.startswith((addresses.JOURNAL, addresses.COLD))
            if keyed and (convert := converters[addresses.table_and_time(address)[0]]):
                data = _converted(data, node, convert, in_journal=rest.startswith(addresses.JOURNAL))
            changes.put(new_prefix + rest, data)
            if changes.bytes_put > _BYTES_PER_TRANSACTION or len(changes.values) >= _ENTRIES_PER_TRANSACTION:
                return
            yield

    while True:
        changes = Changes()
        await run_paced(fill(changes), clock)
        if not changes:
            break
        await writer.store.write(changes)
    writer.manifest["next_step_id"] += 1
    writer.manifest["steps"][node.name]["id"] = new_id
    writer.catalogs[node.name] = Catalog(node.name, new_id, catalog.tables)
    writer.changes.clear(addresses.span_of(old_prefix))
    send_rows_again(writer.manifest, node.name)


def _converter(node: Node, table: str, table_kind: str, done: Done) -> Convert | None:
    """What turns one of the table's entries into its new form, unless they stay as they are."""
    functions, state = _functions_of(node), _state_in(table)
    shape, fn = shape_of(node.kind, table, table_kind), functions.get(state, functions.get(None))
    if shape is None or fn is None or _has_acted(fn, state, done):
        return None
    convert = _blaming(fn, node.name)
    if node.definition.get("aggregator") == Reduce.STORED_NAME:
        return lambda entry: shape(entry, lambda accumulator: tuple(map(convert, accumulator)))
    if node.definition.get("aggregator") in _NONE_WHEN_EMPTY:
        return lambda entry: shape(entry, lambda accumulator: None if accumulator is None else convert(accumulator))
    return lambda entry: shape(entry, convert)


def _converted(data: bytes, node: Node, convert: Convert, *, in_journal: bool) -> bytes:
    with for_migration():
        keys, values = codec.decode(data, node.name)
    try:
        codec.dumps(keys)
    except ChangedClassError:
        raise StateError(
            f"the class of step {node.name!r}'s keys has changed, and migrate converts only values"
        ) from None
    if not in_journal:
        values = convert(values)
    elif values is not None:
        values = list(map(convert, values))
    try:
        return codec.encode((keys, values), node.name, "state")
    except StepError as error:
        if not isinstance(error.__cause__, ChangedClassError):
            raise
        problem = f"migrate left {error.__cause__} in the state, which its class can no longer hold: convert that too"
        raise StepError(node.name, problem) from None


def _blaming(fn: Convert, step: str) -> Convert:
    def convert(value: Any) -> Any:
        try:
            # Entries that were pickled together may share an object, which `fn` may change in place.
            converted = fn(private_copy(value))
        except Exception as error:
            raise StepError(step, error, value) from error
        if converted is None and value is not None:
            raise StepError(step, "migrate returned None: it must return the value in its new form", value)
        return converted

    return convert
