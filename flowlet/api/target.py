"""Finds the flow that `FILE[:NAME]` or `MODULE[:NAME]` means, or calls the function of that name for it.

A checkpoint names each class by its module, so a file is always imported under one name: its own, after those
of the packages around it. Neither the working directory nor the way it was given changes that.
"""

import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from flowlet.core.errors import FlowError, type_name
from flowlet.core.masking import mask_text, remember_secrets
from flowlet.plan.graph import Graph, graph_of

from .arguments import BadArguments, bind, with_variables
from .flow import Flow

_FLOW = (Flow, "Flow", "flowlet.Flow")


class NoSuchFlow(FlowError):
    pass


class Unloadable(FlowError):
    """`__cause__` is what the user's module raised."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        return f"{self.where} could not be loaded: {self.problem}"


class Target:
    """Builds the same flow in any process. Its repr shows no argument."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        if not isinstance(arguments, Mapping) or not all(isinstance(each, str) for each in arguments):
            raise FlowError(f"arguments must be a dict by the names of parameters, not a {type_name(arguments)}")
        self._name = name
        try:
            # As they are now. Their classes may be the target's own, and are loaded after it.
            self._arguments = pickle.dumps(dict(arguments))
        except Exception as error:
            raise FlowError(f"every worker gets the arguments of {name}, so they must pickle: {error}") from None

    def __call__(self) -> Graph:
        _find(self._name)
        return graph_of(load_flow(self._name, pickle.loads(self._arguments)))


def arguments_for(target: str, given: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    found = _find(target)
    return dict(given) if isinstance(found, Flow) else with_variables(found, given, variables)


def load_flow(target: str, arguments: Mapping[str, Any] | None = None) -> Flow:
    if isinstance(found := _find(target), Flow):
        if arguments:
            raise BadArguments(
                f"{target} is a Flow, and takes no {min(arguments)!r}: name a function that has it and returns the flow"
            )
        return found
    remember_secrets(sys.modules[__name__], arguments or {})
    make = bind(found, target, arguments or {})
    try:
        flow = make()
    except Exception as error:
        raise Unloadable(target, mask_text(f"{type(error).__name__}: {error}")) from error
    if isinstance(flow, Flow):
        return flow
    if inspect.iscoroutine(flow):
        flow.close()
        raise NoSuchFlow(f"{target} is async, but a flow is built without I/O: use `def`, and flow.resource to connect")
    returned = "None" if flow is None else f"a {type_name(flow)}"
    raise NoSuchFlow(f"{target} returned {returned}, not a Flow. End it with `return flow`.")


def _find(target: str) -> Flow | Callable[..., Any]:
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
    if isinstance(found, Flow) or (callable(found) and not isinstance(found, type)):
        return found
    problem = (
        f"{name!r} in {where} is a {type_name(found)}, not a Flow or a function"
        if hasattr(module, name)
        else f"{where} has nothing named {name!r}"
    )
    flows = [f"{where}:{each}" for each, value in vars(module).items() if _promises_a_flow(value)]
    fix = "Write `flow = Flow(...)` at its top level, or name a function that returns one."
    raise NoSuchFlow(f"{problem}. " + (f"Did you mean {' or '.join(flows)}?" if flows else fix))


def _promises_a_flow(value: object) -> bool:
    with suppress(NameError):  # Annotations that are read only now.
        return isinstance(value, Flow) or (inspect.isfunction(value) and value.__annotations__.get("return") in _FLOW)
    return False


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
