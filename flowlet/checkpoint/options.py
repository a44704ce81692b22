"""How a job takes checkpoints."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from flowlet.core.errors import FlowError, brief, type_name
from flowlet.core.options import Place, is_url, local_path, require_choice, require_count, require_url
from flowlet.core.times import Duration, to_ms, to_seconds

from .savepoints import is_periodic

if TYPE_CHECKING:
    from obstore.store import ObjectStore
else:
    ObjectStore = Any  # It is an extra, and `get_type_hints` must work without it.

Mode = Literal["unaligned", "aligned", "at_least_once"]


@dataclass(frozen=True)
class Savepoints:
    """Takes a savepoint under `directory`, a path or a URL, at each `every`, and keeps the newest `keep`."""

    directory: str | Path
    _: KW_ONLY
    every: Duration
    keep: int = 3

    def __post_init__(self) -> None:
        require_place(self.directory, "Savepoints")
        require_count(self.keep, "Savepoints' keep")
        _require_a_millisecond(self.every, "Savepoints' every")


@dataclass(frozen=True)
class Checkpoints:
    """Keeps a job's state in `directory`, from which it resumes by itself.

    A checkpoint starts every `interval` (None: only on demand), at least `min_pause` after the last one
    ended, and fails if it takes longer than `timeout`. A job waits up to `lock_timeout` for another that uses
    the directory. Keyed state beyond about `cache_bytes` of memory stays on disk.

    `remote` is a URL (s3://, gs://, az:// or file://) or an obstore store. With it the job survives the loss of its
    machine, and the directory is a cache. `must_exist` refuses to start without a checkpoint or a savepoint.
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
    remote: str | ObjectStore | None = None
    must_exist: bool = False

    def __post_init__(self) -> None:
        if is_url(str(self.directory)):
            raise FlowError("Checkpoints' directory is a URL, but must be on this machine: give the URL as `remote`")
        require_path(self.directory, "Checkpoints")
        if not isinstance(self.savepoints, Savepoints | None):
            raise FlowError(f"savepoints must be Savepoints(directory, every=...), not {brief(self.savepoints)}")
        if isinstance(self.remote, str):
            object.__setattr__(self, "remote", url := require_url(self.remote, "remote"))
            if is_periodic(url.rpartition("/")[2]):
                raise FlowError("remote is a periodic savepoint, which is deleted in time: give it as from_savepoint")
        elif self.remote is not None and not type(self.remote).__module__.startswith("obstore"):
            raise FlowError(f"remote must be a URL as a str, or an obstore store, not a {type_name(self.remote)}")
        require_choice(self.must_exist, "Checkpoints' must_exist", (False, True), kind=bool)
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


def require_place(place: object, what: str) -> Place:
    """Where a savepoint can be."""
    return require_url(place, what) if is_url(place) else require_path(place, what)


def _require_a_millisecond(duration: Duration, what: str) -> None:
    if to_ms(duration, what) < 1:
        raise FlowError(f"{what} must be at least a millisecond, not {duration}")
