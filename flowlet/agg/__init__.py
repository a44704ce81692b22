"""Aggregators: what a window or a table keeps of its records."""

from .base import Aggregator
from .distinct import CountDistinct
from .fields import Fields
from .numeric import Count, Max, Mean, Min, Sum
from .ordered import Collect, First, Last
from .ranked import TopK

__all__ = [
    "Aggregator",
    "Collect",
    "Count",
    "CountDistinct",
    "Fields",
    "First",
    "Last",
    "Max",
    "Mean",
    "Min",
    "Sum",
    "TopK",
]
