"""Type variables. As a rule T and U are records, K a key, V a value, A an accumulator and R a result."""

from typing import TypeVar

A = TypeVar("A")
D = TypeVar("D")
G = TypeVar("G")
K = TypeVar("K")
P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
K_co = TypeVar("K_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)
U_co = TypeVar("U_co", covariant=True)
V_co = TypeVar("V_co", covariant=True)
K_contra = TypeVar("K_contra", contravariant=True)
T_contra = TypeVar("T_contra", contravariant=True)
U_contra = TypeVar("U_contra", contravariant=True)
