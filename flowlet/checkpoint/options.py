"""How a job takes checkpoints."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, get_args

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_choice, require_count
from flowlet.core.times import Duration, to_ms, to_seconds

Mode = Literal["unaligned", "aligned", "at_least_once"]


@dataclass(frozen=True)
class Checkpoints:
    """Keeps a job's state in `directory`, from which it resumes by itself.

    A checkpoint starts every `interval` (None: only on demand), at least `min_pause` after the last one
    ended, and fails if it takes longer than `timeout`. A job waits up to `lock_timeout` for another that uses
    the directory. Keyed state beyond about `cache_bytes` of memory stays on disk.
    """

    directory: str | Path
    _: KW_ONLY
    interval: Duration | None = 1.0
    mode: Mode = "unaligned"
    min_pause: Duration = 0
    timeout: Duration = 600
    lock_timeout: Duration = 0
    cache_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        if not isinstance(self.directory, str | Path) or not self.directory:
            raise FlowError(f"Checkpoints needs the path of a directory, not {brief(self.directory)}")
        require_choice(self.mode, "Checkpoints' mode", get_args(Mode))
        require_count(self.cache_bytes, "Checkpoints' cache_bytes")
        to_ms(self.min_pause, "Checkpoints' min_pause")
        to_seconds(self.lock_timeout, "Checkpoints' lock_timeout")
        _require_a_millisecond(self.timeout, "Checkpoints' timeout")
        if self.interval is not None:
            _require_a_millisecond(self.interval, "Checkpoints' interval")


def _require_a_millisecond(duration: Duration, what: str) -> None:
    if to_ms(duration, what) < 1:
        raise FlowError(f"{what} must be at least a millisecond, not {duration}")
