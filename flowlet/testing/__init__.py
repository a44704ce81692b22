"""Tools for testing flows."""

from .harness import Harness

__all__ = ["Harness"]
