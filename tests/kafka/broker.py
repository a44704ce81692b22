"""Apache Kafka from its Maven artifacts, on 127.0.0.1. `make kafka` runs one node until it is interrupted."""

import hashlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(__file__).parents[2] / ".cache" / "kafka"
HOST = "127.0.0.1"
USUAL_PORT = 9092
# "admin" may do everything, as may anyone on the plaintext listener. "limited" may do what ACLs allow.
PASSWORDS = {"admin": "admin-secret", "limited": "limited-secret"}

_STORE_PASSWORD = "for-tests"
_START_SECONDS = 150
_QUICK_START = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xms256m"]
_JAVA = ["java", "-Xmx512m", *_QUICK_START, "-Djava.net.preferIPv4Stack=true"]


def missing_tools():
    """What to install before a broker can run, or None."""
    missing = [tool for tool in ("java", "keytool", "mvn") if shutil.which(tool) is None]
    if not missing:
        return None
    return (
        f"Kafka needs {' and '.join(missing)}: install Java 17 or later and Maven "
        "(apt-get install default-jre-headless maven), or set FLOWLET_TEST_KAFKA to a broker's address"
    )


def fetch_jars():
    jars = CACHE / hashlib.sha256(POM.read_bytes()).hexdigest()[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not jars.exists():
            draft = jars.with_suffix(".draft")
            _run("mvn", "-B", "-q", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={draft}")
            draft.rename(jars)
    return jars


class Broker:
    """One KRaft node, which is its own controller unless it `joins` another."""

    def __init__(self, directory, *, port=0, secure=False, joins=None, node=1, replicas=1):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.certificate = self.directory / "certificate.pem"
        self._java = [*_JAVA, "-cp", f"{fetch_jars()}/*"]
        self._process = None
        self._ports = dict(zip(("PLAINTEXT", "CONTROLLER", "SASL_PLAINTEXT", "SASL_SSL"), _free_ports(port, 0, 0, 0)))
        self.address = self.address_for("PLAINTEXT")

        listeners = ["PLAINTEXT", *(("SASL_PLAINTEXT", "SASL_SSL") if secure else ())]
        settings = {
            "process.roles": "broker" if joins else "broker,controller",
            "node.id": node,
            "controller.quorum.voters": f"1@{(joins or self).address_for('CONTROLLER')}",
            "controller.listener.names": "CONTROLLER",
            "listeners": self._listeners(listeners if joins else [*listeners, "CONTROLLER"]),
            "advertised.listeners": self._listeners(listeners),
            "listener.security.protocol.map": ",".join(["CONTROLLER:PLAINTEXT", *(f"{n}:{n}" for n in listeners)]),
            "log.dirs": self.directory / "data",
            **_small_and_quick(replicas),
            **(self._security() if secure else {}),
        }
        self._settings = self.directory / "server.properties"
        self._settings.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        _run(
            *self._java,
            "kafka.tools.StorageTool",
            "format",
            "--cluster-id=flowlet-test-cluster-0",
            "-c",
            self._settings,
        )

    def address_for(self, listener):
        return f"{HOST}:{self._ports[listener]}"

    def start(self):
        log = self.directory / "broker.log"
        with log.open("wb") as output:
            command = [*self._java, "kafka.Kafka", self._settings]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        deadline = time.monotonic() + _START_SECONDS
        while b"Kafka Server started" not in log.read_bytes():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"Kafka did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.1)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def wait(self):
        return self._process.wait()

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *error):
        self.kill()

    def _listeners(self, names):
        return ",".join(f"{name}://{self.address_for(name)}" for name in names)

    def _security(self):
        store = self.directory / "keys.p12"
        keytool = [
            "keytool",
            "-J-XX:TieredStopAtLevel=1",
            "-alias",
            "broker",
            "-keystore",
            store,
            "-storepass",
            _STORE_PASSWORD,
        ]
        _run(*keytool, "-genkeypair", "-keyalg", "EC", "-dname", "CN=broker", "-ext", f"san=ip:{HOST}")
        _run(*keytool, "-exportcert", "-rfc", "-file", self.certificate)
        users = " ".join(f'user_{name}="{password}"' for name, password in PASSWORDS.items())
        login = f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
        return {
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": login,
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": store,
            "ssl.keystore.password": _STORE_PASSWORD,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin",
        }


def _small_and_quick(replicas):
    return {
        "offsets.topic.replication.factor": replicas,
        "offsets.topic.num.partitions": replicas,
        "transaction.state.log.replication.factor": replicas,
        "transaction.state.log.num.partitions": replicas,
        "transaction.state.log.min.isr": 1,
        "share.coordinator.state.topic.replication.factor": replicas,
        "share.coordinator.state.topic.num.partitions": 1,
        "share.coordinator.state.topic.min.isr": 1,
        "group.initial.rebalance.delay.ms": 0,
        "auto.create.topics.enable": "false",
        "broker.heartbeat.interval.ms": 200,
        # A killed broker cannot come back before its session has ended.
        "broker.session.timeout.ms": 3000,
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 300,
        "log.cleaner.backoff.ms": 200,
        "log.cleaner.dedupe.buffer.size": 8 << 20,
        # Tests stamp records with times long past.
        "log.retention.ms": -1,
    }


def _free_ports(*wishes):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, wish))).getsockname()[1] for wish in wishes]


def _run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")


def main():
    if missing := missing_tools():
        sys.exit(missing)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = 0
    with suppress(OSError):
        [port] = _free_ports(USUAL_PORT)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder, Broker(folder, port=port) as broker:
        print(f"Kafka is listening on {broker.address}. Ctrl-C stops it and deletes its data.", flush=True)
        sys.exit(f"Kafka ended with status {broker.wait()}")


if __name__ == "__main__":
    main()
