"""The dashboard and its JSON API."""

from flowlet.core.extras import require_extra

__all__ = ["dashboard"]

require_extra("web", "the dashboard", "starlette", "uvicorn", "prometheus_client")

from .app import dashboard  # noqa: E402
