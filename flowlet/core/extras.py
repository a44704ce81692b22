"""The error for a missing extra, wherever it is met."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from .errors import MissingExtra

# The API takes objects of these, so a program often imports them before it gets to a check of flowlet's.
_IMPORTED_BY_PROGRAMS = {"obstore": "remote", "polars": "frames", "prometheus_client": "prometheus", "pulsar": "pulsar"}


@contextmanager
def needs_extra(extra: str, user: str, kind: type[MissingExtra] = MissingExtra) -> Iterator[None]:
    """For the imports of an extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise kind(_advice(extra, user, error.name), name=error.name) from error


def require_extra(extra: str, user: str, *modules: str) -> None:
    """For modules that are imported only later."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtra(_advice(extra, user, module), name=module)


def advice_on_extra(error: BaseException) -> str | None:
    """What to install, if a program failed for want of an extra."""
    if isinstance(error, MissingExtra):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in _IMPORTED_BY_PROGRAMS:
        return _advice(_IMPORTED_BY_PROGRAMS[error.name], "it", error.name)
    return None


def _advice(extra: str, user: str, module: str | None) -> str:
    # The package index lacks the distribution. So only an installer that sees the installed one can add its extra.
    return (
        f"{user} needs the extra `{extra}`, since {module} is missing. "
        f"In this environment, run: pip install 'flowlet-dataflow[{extra}]'"
    )
