"""Runs an app under real uvicorn, on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

CLICKS = "examples.clicks.app:app"
_ROOT = Path(__file__).parents[2]
# It only keeps a broken test from hanging.
_TIMEOUT = 60

CLICKS_CAN_RUN = find_spec("fastapi.sse") is not None
needs_clicks = pytest.mark.skipif(not CLICKS_CAN_RUN, reason="the clicks example needs FastAPI 0.135")


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def url(self):
        return self.wait_for(r"running on (http://\S+)")[1]

    def wait_for(self, pattern):
        deadline = time.monotonic() + _TIMEOUT
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if match := re.search(pattern, self.log):
                return match
            assert not over, self.log
            time.sleep(0.01)

    def wait(self):
        return self.process.wait(_TIMEOUT)


@contextmanager
def serving(directory, *options, app=CLICKS):
    command = [sys.executable, "-m", "uvicorn", app, "--host=127.0.0.1", "--port=0", "--no-access-log", *options]
    environment = os.environ | {"CLICKS_STATE": str(directory / "state")}
    log_file = directory / "uvicorn.log"
    with (
        log_file.open("w") as log,
        subprocess.Popen(command, cwd=_ROOT, env=environment, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield Server(process, log_file)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its workers.
