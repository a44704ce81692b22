"""A job's options, and the mistakes that can be made with them."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

from flowlet.checkpoint.options import Checkpoints, require_place
from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_choice, require_count
from flowlet.core.times import epoch_ms, require_moment

from .restart import Restart, policy_of


@dataclass
class JobSettings:
    """The options that a job runs with, checked."""

    batch_size: int
    capacity: int
    capacity_bytes: int
    chaining: bool
    checkpoints: Checkpoints | None
    restart: Restart | None
    from_savepoint: str | Path | None
    drop_state: Collection[str]
    shared: bool = False
    rewind_to: datetime | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoints, Checkpoints | None):
            raise FlowError(f"checkpoints must be Checkpoints(directory), not {brief(self.checkpoints)}")
        if not isinstance(self.restart, Restart | None):
            raise FlowError(f"restart must be Restart(attempts), not {brief(self.restart)}")
        for option in ("restart", "from_savepoint", "rewind_to"):
            if self.checkpoints is None and getattr(self, option) is not None:
                raise FlowError(f"{option} needs somewhere to keep state: add checkpoints=Checkpoints(directory)")
        if self.rewind_to is not None:
            require_moment(self.rewind_to, "rewind_to")
        require_choice(self.shared, "shared", (False, True), kind=bool)
        if self.shared and self.checkpoints is None:
            raise FlowError("processes share a job through its state directory: add checkpoints=Checkpoints(directory)")
        if isinstance(self.drop_state, str):
            raise FlowError(f"drop_state is a list of step names: write drop_state=[{self.drop_state!r}]")
        if self.from_savepoint is not None:
            self.from_savepoint = require_place(self.from_savepoint, "from_savepoint")
        self.drop_state = tuple(self.drop_state)
        require_count(self.batch_size, "batch_size")
        require_count(self.capacity, "capacity")
        require_count(self.capacity_bytes, "capacity_bytes")

    @property
    def rewind_ms(self) -> int | None:
        return None if self.rewind_to is None else epoch_ms(self.rewind_to)

    def describe(self) -> dict[str, object]:
        policy = self.restart and policy_of(self.restart)
        options = self.checkpoints
        # Not `asdict` of the whole, which would copy a remote that is an obstore store.
        checkpoints = options and vars(options) | {"savepoints": options.savepoints and asdict(options.savepoints)}
        rewind_to = self.rewind_to and self.rewind_to.isoformat()
        return vars(self) | {"checkpoints": checkpoints, "restart": policy, "rewind_to": rewind_to}
