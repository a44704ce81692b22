"""Type variables: T is a record, R a result and V a value."""

from typing import TypeVar

R = TypeVar("R")
T = TypeVar("T")
V_co = TypeVar("V_co", covariant=True)
