"""The dashboard and its JSON API."""

from importlib.util import find_spec

from flowlet.core.errors import MissingExtra

__all__ = ["dashboard"]

if missing := [name for name in ("starlette", "uvicorn", "prometheus_client") if find_spec(name) is None]:
    raise MissingExtra(f"the dashboard needs {' and '.join(missing)}: pip install 'flowlet-dataflow[web]'")

from .app import dashboard
