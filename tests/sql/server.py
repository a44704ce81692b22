"""A PostgreSQL of the tests' own on 127.0.0.1, and a relay to it that can fail as networks do.

`make test` starts its own PostgreSQL and PgBouncer (`apt-get install postgresql pgbouncer`). Without them it skips
those tests, and with CI=true it fails. `make soak` adds hundreds of kills, and runs the tests that both databases share
through PgBouncer too.
"""

import asyncio
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tests.java import HOST, free_ports

MISSING = "the PostgreSQL tests need its server programs: apt-get install postgresql"
# The tests' own user needs no password, which saves time.
_ACCESS = f"host all admin {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"


def find_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = debian[-1] if debian else shutil.which("initdb")
    return found and Path(found).resolve().parent


class Server:
    def __init__(self, programs, fsync=False):
        self._programs = programs
        # Without fsync it still survives its own crash, if not the machine's.
        self._options = [] if fsync else ["-F"]
        # It refuses to run as root, and another user cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="flowlet-postgres-"))
        self._as_owner = {"cwd": self._folder, "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        [self.port] = free_ports(0)
        self._process = None

    def __enter__(self):
        try:
            options = ["--no-sync", "--username=admin", "--encoding=UTF8", "--locale=C", "--auth=reject", "data"]
            subprocess.run([self._programs / "initdb", *options], check=True, stdout=subprocess.PIPE, **self._as_owner)
            (self._folder / "data" / "pg_hba.conf").write_text(_ACCESS)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        log = self._folder / "log"
        command = [
            self._programs / "postgres",
            "-D",
            "data",
            "-h",
            HOST,
            "-p",
            str(self.port),
            "-k",
            "",
            *self._options,
        ]
        with log.open("wb") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, **self._as_owner)
        wait_until_logged(self._process, log, b"ready to accept connections")

    def crash(self):
        """Every process ends at once, and the next start recovers from the log."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()


class Relay:
    def __init__(self, port):
        self.replies_to_lose = 0
        """So many of the next replies to COMMIT are lost, each with its connection."""
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._port = port
        self._tasks = []

    @asynccontextmanager
    async def running(self):
        server = await asyncio.start_server(self._accept, HOST, 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, self._port)
        self._tasks += map(
            asyncio.create_task, [self._copy(from_client, to_server), self._copy(from_server, to_client)]
        )

    async def _copy(self, reader, writer):
        try:
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    await self.flowing.wait()
                    if self.replies_to_lose and b"C\0\0\0\x0bCOMMIT\0" in data:
                        self.replies_to_lose -= 1
                        return
                    writer.write(data)
        finally:
            writer.close()


def wait_until_logged(process, log, words):
    deadline = time.monotonic() + 120
    while words not in log.read_bytes():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.002)
