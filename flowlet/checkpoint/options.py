"""How a job takes checkpoints."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, get_args

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import local_path, require_choice, require_count
from flowlet.core.times import Duration, to_ms, to_seconds

Mode = Literal["unaligned", "aligned", "at_least_once"]


@dataclass(frozen=True)
class Savepoints:
    """Takes a savepoint into a new folder under `directory` at each `every`, and keeps the newest `keep`."""

    directory: str | Path
    _: KW_ONLY
    every: Duration
    keep: int = 3

    def __post_init__(self) -> None:
        require_path(self.directory, "Savepoints")
        require_count(self.keep, "Savepoints' keep")
        _require_a_millisecond(self.every, "Savepoints' every")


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
    savepoints: Savepoints | None = None

    def __post_init__(self) -> None:
        require_path(self.directory, "Checkpoints")
        if not isinstance(self.savepoints, Savepoints | None):
            raise FlowError(f"savepoints must be Savepoints(directory, every=...), not {brief(self.savepoints)}")
        require_choice(self.mode, "Checkpoints' mode", get_args(Mode))
        require_count(self.cache_bytes, "Checkpoints' cache_bytes")
        to_ms(self.min_pause, "Checkpoints' min_pause")
        to_seconds(self.lock_timeout, "Checkpoints' lock_timeout")
        _require_a_millisecond(self.timeout, "Checkpoints' timeout")
        if self.interval is not None:
            _require_a_millisecond(self.interval, "Checkpoints' interval")


def require_path(path: object, what: str) -> Path:
    if not isinstance(path, str | Path) or not path:
        raise FlowError(f"{what} needs the path of a directory, not {brief(path)}")
    return local_path(path, f"the path for {what}").absolute()


def _require_a_millisecond(duration: Duration, what: str) -> None:
    if to_ms(duration, what) < 1:
        raise FlowError(f"{what} must be at least a millisecond, not {duration}")
