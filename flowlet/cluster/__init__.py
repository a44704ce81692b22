"""One flow on several processes, or on a Ray cluster."""

from .cluster import Cluster

__all__ = ["Cluster"]
