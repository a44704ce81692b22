"""What the tests' Java servers share: jars from Maven, free ports on 127.0.0.1, and a process to start and kill."""

import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from filelock import FileLock

CACHE = Path(__file__).parents[1] / ".cache"
HOST = "127.0.0.1"

_START_SECONDS = 150
_QUICK_START = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xms256m"]
_JAVA = ["java", "-Xmx512m", *_QUICK_START, "-Djava.net.preferIPv4Stack=true"]


def missing_java(server):
    """What to install before the server can run, or None."""
    missing = [tool for tool in ("java", "keytool", "mvn") if shutil.which(tool) is None]
    if not missing:
        return None
    return (
        f"{server} needs {' and '.join(missing)}: install Java 17 or later and Maven "
        "(apt-get install default-jre-headless maven)"
    )


def skip_unless_ci(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    warnings.warn(reason, stacklevel=1)  # pytest does not show the reason for a skip.
    pytest.skip(reason)


def fetch_jars(pom):
    cache = CACHE / pom.parent.name
    jars = cache / hashlib.sha256(pom.read_bytes()).hexdigest()[:12]
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not jars.exists():
            draft = jars.with_suffix(".draft")
            run("mvn", "-B", "-q", "-f", pom, "dependency:copy-dependencies", f"-DoutputDirectory={draft}")
            draft.rename(jars)
    return jars


def free_ports(*wishes):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, wish))).getsockname()[1] for wish in wishes]


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")


def serve(kind, usual_port, missing, where):
    """Runs a server as a program, on its usual port if that is free, until it is interrupted."""
    if missing:
        sys.exit(missing)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = 0
    with suppress(OSError):
        [port] = free_ports(usual_port)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder, kind(folder, port=port) as server:
        print(f"{where(server)}. Ctrl-C stops it and deletes its data.", flush=True)
        sys.exit(f"The server ended with status {server.wait()}")


class ServerProcess:
    """A subclass has `start`, which sets `process`."""

    process = None

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def wait(self):
        return self.process.wait()

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *error):
        self.kill()


class JavaServer(ServerProcess):
    """A subclass sets `arguments`, which follow `java`, and `ready`, which the server logs once it serves."""

    arguments: list
    ready: bytes

    def __init__(self, directory, pom):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.java = [*_JAVA, "-cp", f"{fetch_jars(pom)}/*"]

    def write_settings(self, name, settings):
        path = self.directory / name
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return path

    def start(self):
        log = self.directory / "broker.log"
        with log.open("wb") as output:
            command = [*self.java, *self.arguments]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        deadline = time.monotonic() + _START_SECONDS
        while self.ready not in log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.1)
