"""What a remote costs, with MinIO on loopback.

REMOTE_PARTS chooses among workloads, lag, sends, large and small. `large` and `small` each make 1 GB of state, of
large and of small values, and need 10 GB of disk. STATE_SCALE scales those two.
"""

import asyncio
import os
from functools import partial
from uuid import uuid4

from obstore.store import from_url

from flowlet import Checkpoints
from tests.remote.minio import BUCKET

PARTS = os.environ.get("REMOTE_PARTS", "workloads,lag,sends,large,small").split(",")
DOWNLOADS_AT_ONCE = 4


def new_url():
    return f"s3://{BUCKET}/{uuid4().hex}"


def sizes(url):
    return {each["path"]: each["size"] for each in from_url(url).list().collect()}


def with_remote(module, url, fn, *arguments):
    """Runs another benchmark's function, whose jobs get this remote or one of their own under it."""
    module = __import__(f"benchmarks.{module}", fromlist=["Checkpoints"])
    module.Checkpoints = partial(Checkpoints, remote=url)
    answer = fn(*arguments)
    return asyncio.run(answer) if asyncio.iscoroutine(answer) else answer


def fresh(module, remote, fn, *arguments):
    url = new_url() if remote else None
    try:
        return with_remote(module, url, fn, *arguments)
    finally:
        if url:
            from_url(url).delete(list(sizes(url)))
