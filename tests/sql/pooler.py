"""A PgBouncer of the tests' own on 127.0.0.1, in transaction mode."""

import os
import shutil
import subprocess

from tests.java import CACHE, HOST, free_ports
from tests.sql.server import wait_until_logged

MISSING = "these tests need PgBouncer: apt-get install pgbouncer, or let .ci/run unpack it"

_SETTINGS = {
    "listen_addr": HOST,
    "unix_socket_dir": "",
    "auth_type": "any",
    "pool_mode": "transaction",
    "server_login_retry": 0.05,
    # No transaction finds anything that an earlier one left in the session.
    "server_reset_query_always": 1,
}


def find_program():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path=f"/usr/sbin:{CACHE}/pgbouncer/usr/sbin")


class Pooler:
    def __init__(self, program, folder, server_port):
        self._program, self._folder, self.server_port = program, folder, server_port
        [self.port] = free_ports(0)
        self._process = None

    def start(self, **settings):
        """Kills the one that runs."""
        self.kill()
        # It refuses to stay root, and reads its settings before it becomes another user.
        settings = _SETTINGS | {"listen_port": self.port} | ({"user": "nobody"} if os.geteuid() == 0 else {}) | settings
        lines = ["[databases]", f"postgres = host={HOST} port={self.server_port} user=admin", "[pgbouncer]"]
        ini, log = self._folder / "pgbouncer.ini", self._folder / "pgbouncer.log"
        ini.write_text("\n".join([*lines, *(f"{name} = {value}" for name, value in settings.items()), ""]))
        with log.open("wb") as output:
            command = [self._program, ini]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        wait_until_logged(self._process, log, b"process up")

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
