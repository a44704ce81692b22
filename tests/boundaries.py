"""A lint rule: no package uses another's private names, or assigns to its fields. python -m tests.boundaries

ruff's SLF001 draws that line around each class. Here a public class hides from users what its own package needs, so
the line is around the package: the first level below `flowlet/` or `connectors/`. The rule goes by names, not types.
"""

import ast
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Plain records that exist to be filled in by others: a flow's description, and a step's totals.
OPEN_RECORDS = {"Graph", "Node", "Counters"}
# These are Python's or anyio's, though a class here has the same name.
FOREIGN = {"__cause__", "_fields", "_replace", "deadline"}


def package_of(module):
    return ".".join(module.split(".")[:2])


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def defined_in(scope):
    """The names that a module or a class defines, with those that a class sets on `self`."""
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    for node in ast.walk(scope) if isinstance(scope, ast.ClassDef) else ():
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            yield node.attr


def violations(sources):
    """`sources` has each module's text by its name."""
    trees = {module: ast.parse(text) for module, text in sources.items()}
    owners, open_fields = defaultdict(set), set()
    for module, tree in trees.items():
        for scope in [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))]:
            for name in defined_in(scope):
                owners[name].add(package_of(module))
            if getattr(scope, "name", None) in OPEN_RECORDS:
                open_fields.update(defined_in(scope))
    for module, tree in trees.items():
        package = package_of(module)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                name, is_written = node.attr, not isinstance(node.ctx, ast.Load) and node.attr not in open_fields
            elif isinstance(node, ast.alias):
                name, is_written = node.name, False
            else:
                continue
            if (
                (is_written or is_private(name))
                and name not in FOREIGN
                and owners[name]
                and package not in owners[name]
            ):
                verb = "assigns to" if is_written else "uses"
                yield f"{module}:{node.lineno} {verb} {name}, which belongs to {' or '.join(sorted(owners[name]))}"


if __name__ == "__main__":
    paths = [path.relative_to(ROOT) for top in ("flowlet", "connectors") for path in (ROOT / top).rglob("*.py")]
    found = list(violations({".".join(path.with_suffix("").parts): (ROOT / path).read_text() for path in paths}))
    sys.exit("\n".join(found) or None)
