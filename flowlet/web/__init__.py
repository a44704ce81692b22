"""The dashboard and its JSON API."""

from importlib.util import find_spec

from flowlet.core.errors import FlowletError

__all__ = ["dashboard"]


class _MissingExtra(FlowletError, ImportError):
    pass


if missing := [name for name in ("starlette", "uvicorn", "prometheus_client") if find_spec(name) is None]:
    raise _MissingExtra(f"the dashboard needs {' and '.join(missing)}: pip install 'flowlet-dataflow[web]'")

from .app import dashboard  # noqa: E402 (after the check)
