"""Calling a worker in another process."""

from typing import Any, Protocol

from .errors import JobError


class Unreachable(JobError):
    """The worker is not there, or has died during the call. The call may have had its effect."""


class Peer(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """Awaits a method of the Worker, and raises what that raises, or Unreachable. Calls may overlap."""
