"""Aggregators: what a window or a table keeps of its records."""

from .base import Aggregator
from .fields import Fields
from .numeric import Count, Max, Mean, Min, Sum

__all__ = ["Aggregator", "Count", "Fields", "Max", "Mean", "Min", "Sum"]
