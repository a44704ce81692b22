"""A MinIO of the tests' own on 127.0.0.1."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from filelock import FileLock

from tests.java import CACHE, HOST, ServerProcess, free_ports, run

BUCKET = "flowlet"
USER, PASSWORD = "flowlet-tests", "a-password-of-the-tests"
MISSING = "the tests of remotes need `minio`, or `micromamba` to fetch it from conda-forge"


def find_minio():
    """Fetches it if need be. None if that cannot be done."""
    if found := shutil.which("minio"):
        return Path(found)
    prefix = CACHE / "minio"
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "minio.lock"):
        if not (prefix / "ready").exists():
            if shutil.which("micromamba") is None:
                return None
            run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", "minio-server")
            (prefix / "ready").touch()
    return prefix / "bin" / "minio"


def login(port):
    """The environment of a client."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
    }


class Minio(ServerProcess):
    def __init__(self, program, folder):
        self._program = program
        self._folder = Path(folder)
        (self._folder / "data" / BUCKET).mkdir(parents=True)
        [self.port] = free_ports(0)

    def start(self):
        log = self._folder / "log"
        # Without its console and its look for updates, it talks to nobody else.
        settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "BROWSER": "off", "UPDATE": "off"}
        environment = {"PATH": os.defpath, "HOME": self._folder} | {f"MINIO_{k}": v for k, v in settings.items()}
        command = [self._program, "server", "--quiet", "--address", f"{HOST}:{self.port}", self._folder / "data"]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 120
        while not self._serves():
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    def _serves(self):
        connection = HTTPConnection(HOST, self.port, timeout=5)
        try:
            with suppress(OSError):
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
            return False
        finally:
            connection.close()


if __name__ == "__main__":
    raise SystemExit(0 if find_minio() else MISSING)
