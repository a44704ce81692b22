"""Converts a step's stored values before the job starts: with its `migrate`, or for its new aggregator.

The converted entries are written beside the old ones, under a new step id and in bounded transactions. The next
checkpoint names the new id and deletes the old entries, so a crash before it leaves the old state whole.

The function may also get values that were replaced or deleted, since the journals still hold them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from flowlet.agg.difference import as_accumulator, migrating, rearranging
from flowlet.agg.reduce import private_copy
from flowlet.core.clock import Clock
from flowlet.core.errors import StateError, StepError
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.log import Log
from flowlet.core.pace import run_paced
from flowlet.operators.stored_values import Convert, shape_of
from flowlet.operators.tables.members import MemberFinder, accumulate
from flowlet.plan.graph import Node
from flowlet.state import codec
from flowlet.state.classes import ChangedClassError, for_migration
from flowlet.state.keyed import KeyedState, recover_step
from flowlet.state.kinds import PairTable, ValueTable
from flowlet.state.scope import Catalog, StateScope
from flowlet.store import addresses
from flowlet.store.base import Changes

from .definitions import (
    Comparison,
    Done,
    Functions,
    compare,
    done_after,
    functions_of,
    has_acted,
    name_of,
    new_functions,
)
from .fills import send_rows_again
from .manifest import StoredStep, read_manifest
from .writer import CheckpointWriter

_BYTES_PER_TRANSACTION = 8 << 20
_ENTRIES_PER_TRANSACTION = 20_000
_NAMELESS = ("<lambda>", "partial")

# Makes the new form of an entry from its key and its old form.
Converter = Callable[[Any, Any], Any]


async def migrate(writer: CheckpointWriter, clock: Clock, log: Log) -> None:
    """A function acts once on each state. The manifest keeps its name for good, so a rollback does not repeat it."""
    await _clear_leftovers(writer)
    manifest = writer.manifest
    history = manifest["migrations"] = {
        step: done for step, done in manifest["migrations"].items() if step in manifest["steps"]
    }
    for node in (step.node for step in writer.plan.steps.values()):
        done, step_log = history.get(node.name, []), log.for_step(node.name)
        new = new_functions(node, done)
        # A step that starts empty has nothing to convert, now or later.
        if stored := manifest["steps"].get(node.name):
            _warn_of_surprises(functions_of(node), new, writer.catalogs[node.name], step_log)
            compared = compare(stored, node, done)
            if compared.action == "convert":
                if compared.means == "rows":
                    converters = await _from_members(writer, node, clock)
                else:
                    converters = [_converter(stored, node, compared, *table, done) for table in stored["tables"]]
                await _migrate_step(writer, node, converters, clock)
                (step_log.warning if compared.loses else step_log.info)("%s", compared.reason)
        if node.migrate is not None:
            history[node.name] = done_after(node, done)


def _state_in(table: str) -> str:
    return table.split(" ", 1)[-1]


def _warn_of_surprises(functions: Functions, new: Functions, catalog: Catalog, log: Log) -> None:
    for state, fn in functions.items():
        if state not in new and name_of(fn) in _NAMELESS:
            log.warning(
                "did not run migrate, because a function called %s has converted this state before. "
                "If this is a new migration, make it a function with a name of its own",
                name_of(fn),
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


async def _migrate_step(writer: CheckpointWriter, node: Node, converters: list[Converter | None], clock: Clock) -> None:
    catalog, new_id = writer.catalogs[node.name], writer.manifest["next_step_id"]
    old_prefix, new_prefix = addresses.step(catalog.step_id), addresses.step(new_id)
    entries = writer.store.scan(addresses.span_of(old_prefix), page_size=16)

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
    stored = writer.manifest["steps"][node.name]
    stored["id"], stored["kind"], stored["definition"] = new_id, node.kind, node.definition
    writer.catalogs[node.name] = Catalog(node.name, new_id, catalog.tables)
    writer.changes.clear(addresses.span_of(old_prefix))
    send_rows_again(writer.manifest, node.name)


def _converter(
    stored: StoredStep, node: Node, compared: Comparison, table: str, table_kind: str, done: Done
) -> Converter | None:
    """None if the table's entries stay as they are."""
    shape = shape_of(node.kind, table, table_kind, node.aggregator if compared.new_aggregator else None)
    functions, state = functions_of(node), _state_in(table)
    fn = functions.get(state, functions.get(None))
    if shape is None:
        return None
    if compared.means == "parts":
        assert node.aggregator is not None
        convert = rearranging(stored["definition"], node.aggregator.given)
    elif fn is None or has_acted(fn, state, done):
        return None
    else:
        convert = _checked(fn, node, compared)
        if node.aggregator is not None:
            convert = migrating(stored["definition"], node.aggregator.given, convert)

    def converter(key: Any, entry: Any) -> Any:
        try:
            return shape(entry, convert)
        except StepError:
            raise
        except Exception as error:  # The aggregator's `create` or `merge`.
            raise StepError(node.name, error, entry) from error

    return converter


async def _from_members(writer: CheckpointWriter, node: Node, clock: Clock) -> list[Converter | None]:
    """A group's accumulator is made anew, since each of its parts must have seen a row to retract it."""
    catalog, aggregator = writer.catalogs[node.name], node.aggregator
    assert aggregator is not None
    state = KeyedState(StateScope(catalog, range(KEY_GROUPS), clock, writer.store))
    await run_paced(recover_step([state], True, Changes()), clock)
    finder = MemberFinder(state.table("members", PairTable))
    # The journal may hold many versions of a group. Each gets what is right for the last.
    repeated = state.table("rows", ValueTable).saved
    made: dict[Any, Any] = {}

    def converter(group: Any, entry: Any) -> Any:
        accumulator = made[group] if group in made else accumulate(aggregator, finder.take(group), node.name)
        if group in repeated:
            made[group] = accumulator
        return *entry[:2], accumulator

    return [converter if table == "rows" else None for table, _ in catalog.tables]


def _converted(data: bytes, node: Node, convert: Converter, *, in_journal: bool) -> bytes:
    with for_migration():
        keys, values = codec.decode(data, node.name)
    try:
        codec.dumps(keys)
    except ChangedClassError:
        raise StateError(
            f"the class of step {node.name!r}'s keys has changed, and migrate converts only values"
        ) from None
    if not in_journal:
        values = convert(keys, values)
    elif values is not None:
        values = list(map(convert, keys, values))
    try:
        return codec.encode((keys, values), node.name, "state")
    except StepError as error:
        if not isinstance(error.__cause__, ChangedClassError):
            raise
        problem = f"migrate left {error.__cause__} in the state, which its class can no longer hold: convert that too"
        raise StepError(node.name, problem) from None


def _checked(fn: Convert, node: Node, compared: Comparison) -> Convert:
    aggregator = node.aggregator
    # Such as a Max that was a part of a Fields.
    may_be_none = aggregator is not None and compared.new_aggregator and aggregator.create() is None

    def convert(value: Any) -> Any:
        try:
            # Entries that were pickled together may share an object, which `fn` may change in place.
            converted = fn(private_copy(value))
            if converted is not None or value is None or may_be_none:
                return converted if aggregator is None else as_accumulator(aggregator.given, converted)
        except Exception as error:
            raise StepError(node.name, error, value) from error
        raise StepError(node.name, "migrate returned None: it must return the value in its new form", value)

    return convert
