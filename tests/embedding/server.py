"""Runs an app under real uvicorn or gunicorn, on loopback."""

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
needs_metering = pytest.mark.skipif(not CLICKS_CAN_RUN, reason="the metering example needs FastAPI 0.135")
needs_gunicorn = pytest.mark.skipif(
    not (find_spec("gunicorn") and find_spec("uvicorn_worker")), reason="needs gunicorn and uvicorn-worker"
)


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def url(self):
        return self.wait_for(r"(?:running on|Listening at:) (http://\S+)")[1]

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


def serving(directory, *options, app=CLICKS, environment=None):
    command = ["uvicorn", app, "--host=127.0.0.1", "--port=0", "--no-access-log", *options]
    return _running(command, directory, {"CLICKS_STATE": str(directory / "state")} | (environment or {}))


def serving_with_gunicorn(directory, *options, app, environment):
    command = ["gunicorn", app, "--bind=127.0.0.1:0", "--worker-class=uvicorn_worker.UvicornWorker", *options]
    # Otherwise it makes files in the home directory and in /tmp.
    command += [f"--control-socket={directory / 'ctl'}", f"--worker-tmp-dir={directory}"]
    return _running(command, directory, environment)


@contextmanager
def _running(command, directory, environment):
    directory.mkdir(exist_ok=True)
    log_file = directory / f"{command[0]}.log"
    command, environment = [sys.executable, "-m", *command], os.environ | environment
    with (
        log_file.open("w") as log,
        subprocess.Popen(command, cwd=_ROOT, env=environment, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield Server(process, log_file)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its workers.
