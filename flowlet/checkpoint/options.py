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
    """Takes a savepoint under `directory`, a path or a URL, at each `every`, and keeps the newest `keep`.

    Each is named `savepoint-` and the time in UTC. The oldest are removed, so give each job a directory of its own.

    For any savepoint, the sources pause until the channels are empty. If that takes longer than the checkpoints'
    `timeout`, the savepoint fails and the job goes on. The store is then copied on a thread, which loads a second copy
    of the state in memory, one table at a time, so the job is slower meanwhile and needs memory for that. A savepoint
    for a URL is written in the state directory first, which needs room for two copies of the store.
    """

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

    A checkpoint is skipped when nothing has moved. Some cannot wait, so they are unaligned in every `mode` and ignore
    `interval` and `min_pause`: the last one of a run, one that a source requests, one for state that has outgrown
    `cache_bytes`, and one for a transactional sink with 8 MiB of output waiting. At 32 MiB such a sink takes no more.
    Only the failure of its last checkpoint fails the job. While the directory is moved away or deleted, checkpoints
    fail, and a stop takes no last one.

    `cache_bytes` is for all steps together, in each worker. It is compared with an estimate from samples, so memory
    that an extension type does not report counts only as far as it shows in the pickle. Broadcast state, and a window
    while it fires, always stay in memory. A restart first loads all that was in memory before. Windows and timers that
    are due at the same time can come in another order once they have been on disk.

    A remote needs conditional writes and consistent listings, and a folder needs hard links. During an outage the job
    works on until 256 MiB of changes wait. On a line below 10 Mbit/s, or with values of hundreds of megabytes, raise
    obstore's 30 seconds for a request, as with AWS_TIMEOUT=5m. Below 2 Mbit/s uploads fail regardless. Writes to a
    folder have no time limit. obstore cannot be used after a fork, so do not use it before you fork workers. The whole
    store is uploaded again whenever the changes reach half its size, so keep the bucket in the job's region.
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


def directory_of(options: Checkpoints) -> Path:
    return require_path(options.directory, "Checkpoints")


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
