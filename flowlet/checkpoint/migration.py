"""Converts a step's stored values with its `migrate`, before the job starts.

The converted entries are written beside the old ones, under a new step id and in bounded transactions. The next
checkpoint names the new id and deletes the old entries, so a crash before it leaves the old state whole.
"""

from collections.abc import Iterator
from typing import Any

from flowlet.core.clock import Clock
from flowlet.core.errors import StateError, StepError
from flowlet.core.log import Log
from flowlet.core.pace import run_in_slices
from flowlet.operators.stored_values import Convert, shape_of
from flowlet.plan.graph import Node
from flowlet.state import addresses, codec
from flowlet.state.addresses import Span
from flowlet.state.changes import Changes
from flowlet.state.classes import for_migration

from .ledger import Ledger
from .manifest import read_manifest

_BYTES_PER_TRANSACTION = 8 << 20
_ENTRIES_PER_TRANSACTION = 20_000


async def migrate(ledger: Ledger, clock: Clock, log: Log) -> None:
    await _clear_leftovers(ledger)
    manifest, done = ledger.manifest, ledger.manifest["migrations"]
    nodes = [step.node for step in ledger.plan.steps.values() if step.node.migrate is not None]
    # A step that starts empty has nothing to convert, now or later.
    manifest["migrations"] = {node.name: _name_of(node) for node in nodes}
    for node in nodes:
        if node.name in manifest["steps"] and done.get(node.name) != _name_of(node):
            await _migrate_step(ledger, node, clock)
            log.for_step(node.name).info("converted its state with %s", _name_of(node))


def _name_of(node: Node) -> str:
    """A migration acts once, and is known by the name of its function."""
    functions = node.migrate if isinstance(node.migrate, dict) else {"": node.migrate}
    names = {state: getattr(fn, "__name__", type(fn).__name__) for state, fn in functions.items()}
    return ", ".join(f"{state}: {name}" if state else name for state, name in sorted(names.items()))


async def _clear_leftovers(ledger: Ledger) -> None:
    """Of a migration that no checkpoint followed. Its step id will be given out again."""
    unused = Span(addresses.step(read_manifest(ledger.store)["next_step_id"]), addresses.step(2**32 - 1))
    if ledger.store.page(unused, 1):
        changes = Changes()
        changes.clear(unused)
        await ledger.store.write(changes)


async def _migrate_step(ledger: Ledger, node: Node, clock: Clock) -> None:
    catalog, new_id = ledger.catalogs[node.name], ledger.manifest["next_step_id"]
    old_prefix, new_prefix = addresses.step(catalog.step_id), addresses.step(new_id)
    entries = ledger.store.scan(addresses.span_of(old_prefix), page_size=16)

    def fill(changes: Changes) -> Iterator[None]:
        for address, data in entries:
            rest = address.removeprefix(old_prefix)
            if rest.startswith((addresses.JOURNAL, addresses.COLD)):
                table = catalog.tables[addresses.table_and_time(address)[0]]
                data = _converted(data, node, *table, in_journal=rest.startswith(addresses.JOURNAL))
            changes.put(new_prefix + rest, data)
            if changes.bytes_put > _BYTES_PER_TRANSACTION or len(changes.values) >= _ENTRIES_PER_TRANSACTION:
                return
            yield

    while True:
        changes = Changes()
        await run_in_slices(fill(changes), clock)
        if not changes:
            break
        await ledger.store.write(changes)
    ledger.manifest["next_step_id"] += 1
    ledger.manifest["steps"][node.name]["id"] = catalog.step_id = new_id
    ledger.changes.clear(addresses.span_of(old_prefix))


def _converted(data: bytes, node: Node, table: str, table_kind: str, *, in_journal: bool) -> bytes:
    shape = shape_of(node.kind, table, table_kind)
    fn = node.migrate.get(table.split(" ", 1)[-1]) if isinstance(node.migrate, dict) else node.migrate
    if shape is None or fn is None:
        return data
    with for_migration():
        keys, values = codec.decode(data, node.name)
    try:
        hash(tuple(keys) if in_journal else keys)
    except TypeError:
        raise StateError(
            f"the class of step {node.name!r}'s keys has changed, and migrate converts only values"
        ) from None
    if not in_journal:
        values = shape(values, _blaming(fn, node.name))
    elif values is not None:
        values = [shape(value, _blaming(fn, node.name)) for value in values]
    return codec.encode((keys, values), node.name, "state")


def _blaming(fn: Convert, step: str) -> Convert:
    def convert(value: Any) -> Any:
        try:
            converted = fn(value)
        except Exception as error:
            raise StepError(step, error, value) from error
        if converted is None and value is not None:
            raise StepError(step, "migrate returned None: it must return the value in its new form", value)
        return converted

    return convert
