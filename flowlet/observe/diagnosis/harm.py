"""How findings rank."""

from enum import IntEnum, auto

from flowlet.core.finding import Finding


class Harm(IntEnum):
    """Worst first."""

    FAILED = auto()
    RESTARTS = auto()
    UNREACHABLE = auto()
    NO_CHECKPOINTS = auto()
    DROPS_RECORDS = auto()
    NO_RESULTS = auto()
    BLOCKS_LOOP = auto()
    HOLDS_BACK = auto()
    SLOW_CHECKPOINTS = auto()
    WORSENS = auto()
    WASTES = auto()


Ranked = tuple[Harm, Finding]
