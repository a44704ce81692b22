"""Finds the flow that `FILE[:NAME]` or `MODULE[:NAME]` means.

A checkpoint names each class by its module, so a file is always imported under one name: its own, after those
of the packages around it. Neither the working directory nor the way it was given changes that.
"""

import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from flowlet.core.errors import FlowError, type_name
from flowlet.plan.graph import Graph, graph_of

from .flow import Flow


class NoSuchFlow(FlowError):
    pass


class Unloadable(FlowError):
    """`__cause__` is what the user's module raised."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        return f"{self.where} could not be loaded: {self.problem}"


def load_graph(target: str) -> Graph:
    return graph_of(load_flow(target))


def load_flow(target: str) -> Flow:
    where, colon, name = target.rpartition(":")
    if not colon or Path(target).is_file():
        where, name = target, "flow"
    try:
        module = _import(where)
    except NoSuchFlow:
        raise
    except Exception as error:
        raise Unloadable(where, f"{type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if isinstance(found, Flow):
        return found
    problem = (
        f"{name!r} in {where} is a {type_name(found)}, not a Flow"
        if hasattr(module, name)
        else f"{where} has nothing named {name!r}"
    )
    flows = [f"{where}:{each}" for each, value in vars(module).items() if isinstance(value, Flow)]
    fix = f"Did you mean {' or '.join(flows)}?" if flows else "Write `flow = Flow(...)` at its top level."
    raise NoSuchFlow(f"{problem}. {fix}")


def _import(where: str) -> ModuleType:
    _search_first(Path.cwd())
    parts = where.split(".")
    if where.endswith(".py") or Path(where).is_file() or "/" in where or not all(parts):
        path = Path(where)
        if not path.is_file():
            raise NoSuchFlow(f"{where} is a folder, not a file" if path.is_dir() else f"there is no file {where}")
        return _import_file(path)
    for path in (Path(*parts, "__init__.py"), Path(*parts[:-1], f"{parts[-1]}.py")):
        if path.is_file():
            return _import_file(path, where)
    try:
        return import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise  # The module is there, and lacks something that it imports.
        raise NoSuchFlow(f"there is no file or module {where}") from error


def _import_file(path: Path, given_as: str | None = None) -> ModuleType:
    path = path.parent.resolve() / path.name
    root, parts = path.parent, [] if path.name == "__init__.py" else [path.stem.replace(".", "_")]
    while (root / "__init__.py").is_file() and (root.name.isidentifier() or not parts):
        root, parts = root.parent, [root.name, *parts]
    _search_first(root)
    if root != path.parent:
        sys.path.append(str(path.parent))  # Last, so that a package's modules hide no others.
    _require_free(parts[0], root)
    name = ".".join(parts)
    if len(parts) > 1:
        import_module(".".join(parts[:-1]))
    if name not in sys.modules:
        # Relative imports follow the spec's name, which may start with folders that have no __init__.py.
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_file_location(given_as or name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = sys.modules[spec.name] = module_from_spec(spec)
        module.__name__ = name
        loader.exec_module(module)
    return sys.modules[name]


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _require_free(name: str, root: Path) -> None:
    spec = None if name == "__main__" else find_spec(name)
    elsewhere = spec is not None and spec.origin is not None and root not in Path(spec.origin).parents[:2]
    if elsewhere or name == "__main__" or name in sys.stdlib_module_names:
        raise NoSuchFlow(f"{name!r} is the name of another module: rename {root / name}")
