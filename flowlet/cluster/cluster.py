"""The handle of a flow that runs on several workers."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from flowlet.api.target import Target
from flowlet.core.errors import FlowError, brief
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.options import require_count
from flowlet.job.job import Job, JobOptions
from flowlet.job.options import JobSettings

from .launcher import Launcher
from .processes import Processes
from .supervisor import ClusterSupervisor
from .worker import HostedWorker

_DEFAULTS = {name: each.default for name, each in inspect.signature(Job).parameters.items() if name != "flow"}


class Cluster(Job):
    """Runs a flow inside `async with`, on `workers` processes of this machine, or with `ray` on actors at that address.

    `target` is "FILE[:NAME]" or "MODULE[:NAME]", since every worker loads the flow itself. `workers` is at most 128,
    and "auto" takes the usable cores. It has the options and the methods of Job. State that was stored by another
    number of workers is rescaled at the start. If the target is a function, each worker calls it with `arguments`, and
    its annotations convert those that are text.

    `parallelism`, `rescale`, `partition_by`, `capacity_bytes` and `cache_bytes` hold within each worker, and each
    enters the flow's resources itself. A first start opens the connectors twice. Without checkpoints, records cross at
    once and any failure ends the job. With `interval=None` they cross only when a checkpoint is asked for or enough
    wait. Arguments that are not text must pickle, and no FLOWLET_SET_ variable is read.

    A stop, a savepoint, `preload` and the start of a flow that follows the clock wait until the exchanges are empty
    everywhere, and processing-time timers wait with them. For workers that are down or behind, each exchange holds up
    to twice `capacity_bytes`. While its watermark follows the clock, even an idle job takes checkpoints.

    A window sends partial results in place of its records if it fires once by event time, has `on_error="fail"` and no
    reader of `.late`, and its aggregator has `merge` and is not `reduce`, Collect or CountDistinct. It must be
    tumbling, sliding, a calendar window in a fixed zone, or a session window with a built-in aggregator.

    Any other exchange cuts each batch into a piece for each worker, so a record costs more the more workers there are.
    By calculation from the measured costs, such an exchange gains little past about 16 workers. What runs in worker 0
    alone is a limit too. Jobs have been run on up to 64 workers on two cores, and through crashes on up to five.

    `ray` is "auto" or the head's HOST:PORT, and not Ray Client's ray://. If the program has called `ray.init`, that
    connection is used whatever the address. With `ray job submit --working-dir`, give the target by a relative path.
    Ray drops similar lines of what workers print, unless RAY_DEDUP_LOGS=0 is set. A worker starts in the supervisor's
    working directory, and also searches its `sys.path`. A file:// remote must be on a volume that all nodes have at one
    path. `ray job` needs `ray[default]`, and `ray job stop` kills after three seconds, so set
    RAY_JOB_STOP_WAIT_TIME_S to five more than the stop's timeout.
    """

    def __init__(
        self,
        target: str,
        workers: int | Literal["auto"] = 4,
        ray: str | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        **options: Unpack[JobOptions],
    ) -> None:
        if not isinstance(target, str):
            raise FlowError(f"each worker loads the flow, so give its name, such as 'job.py:flow', not {brief(target)}")
        if unknown := options.keys() - _DEFAULTS.keys():
            raise TypeError(f"Cluster has no option {min(unknown)!r}")
        given: dict[str, Any] = _DEFAULTS | options
        reporters, settings = given.pop("reporters"), JobSettings(**given)
        if settings.shared:
            raise FlowError("a shared job runs in one process at a time: leave out either shared or the workers")
        remote = settings.checkpoints and settings.checkpoints.remote
        if not isinstance(remote, str | None):
            raise FlowError("a Cluster's remote must be a URL, since each worker opens it by itself")
        if ray is not None and workers == "auto":
            raise FlowError("workers='auto' counts the cores of this machine: on Ray, give a number")
        if ray is not None and settings.checkpoints is not None and remote is None:
            raise FlowError("on Ray a worker may restart on another machine, so its checkpoints need a remote")
        count = usable_cores() if workers == "auto" else require_count(workers, "workers", most=KEY_GROUPS)
        load, launcher = Target(target, {} if arguments is None else arguments), _launcher(ray)
        self._supervisor = ClusterSupervisor(load, count, launcher, settings, reporters, local=ray is None)
        self.name = self._supervisor.name


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, KEY_GROUPS)


def _launcher(ray: str | None) -> Launcher:
    if ray is None:
        return Processes(HostedWorker)
    from .ray import RayActors

    return RayActors(HostedWorker, ray)
