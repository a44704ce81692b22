"""Aggregators: what a window or a table keeps of its records."""

from .base import Aggregator
from .distinct import ApproxCountDistinct, CountDistinct
from .fields import Fields
from .numeric import Count, Max, Mean, Min, Sum
from .ordered import Collect, First, Last
from .quantile import Quantile
from .ranked import TopK

__all__ = [
    "Aggregator",
    "ApproxCountDistinct",
    "Collect",
    "Count",
    "CountDistinct",
    "Fields",
    "First",
    "Last",
    "Max",
    "Mean",
    "Min",
    "Quantile",
    "Sum",
    "TopK",
]
