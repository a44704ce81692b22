"""Apache Kafka from its Maven artifacts, on 127.0.0.1. `make kafka` runs one node until it is interrupted.

`make test` starts its own broker. Without Java or Maven it skips the Kafka tests, and with CI=true it fails.
FLOWLET_TEST_KAFKA=host:port uses a running broker, and skips the tests that kill it or need SASL. `make soak` adds
hundreds of kills, and clusters of three with unclean elections and a policy for new topics.
"""

from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.java import HOST, JavaServer, free_ports, missing_java, run, serve
from tests.kafka.outsider import Outsider

POM = Path(__file__).with_name("pom.xml")
USUAL_PORT = 9092
# "admin" may do everything, as may anyone on the plaintext listener. "limited" may do what ACLs allow.
PASSWORDS = {"admin": "admin-secret", "limited": "limited-secret"}

_STORE_PASSWORD = "for-tests"


def missing_tools():
    """What to install before a broker can run, or None."""
    missing = missing_java("Kafka")
    return missing and f"{missing}, or set FLOWLET_TEST_KAFKA to a broker's address"


class Broker(JavaServer):
    """One KRaft node, which is its own controller unless it `joins` another."""

    ready = b"Kafka Server started"

    def __init__(self, directory, *, port=0, secure=False, joins=None, node=1, replicas=1, **more):
        super().__init__(directory, POM)
        self.java[-1] += f":{self.directory}"  # For plug-ins.
        self.certificate = self.directory / "certificate.pem"
        self._ports = dict(zip(("PLAINTEXT", "CONTROLLER", "SASL_PLAINTEXT", "SASL_SSL"), free_ports(port, 0, 0, 0)))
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
            **{name.replace("_", "."): value for name, value in more.items()},
        }
        file = self.write_settings("server.properties", settings)
        self.arguments = ["kafka.Kafka", file]
        run(*self.java, "kafka.tools.StorageTool", "format", "--cluster-id=flowlet-test-cluster-0", "-c", file)

    def address_for(self, listener):
        return f"{HOST}:{self._ports[listener]}"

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
        run(*keytool, "-genkeypair", "-keyalg", "EC", "-dname", "CN=broker", "-ext", f"san=ip:{HOST}")
        run(*keytool, "-exportcert", "-rfc", "-file", self.certificate)
        users = " ".join(f'user_{name}="{password}"' for name, password in PASSWORDS.items())
        login = f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
        # With no handler named, the broker takes unsigned tokens, and checks their expiry.
        tokens = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
        return {
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
            "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": f'{tokens} unsecuredLoginStringClaim_sub="-";',
            # It makes the broker end a connection when its token expires.
            "listener.name.sasl_plaintext.oauthbearer.connections.max.reauth.ms": 3_600_000,
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": login,
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": store,
            "ssl.keystore.password": _STORE_PASSWORD,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin",
        }


@contextmanager
def three_brokers(directory, **settings):
    """The first is the controller, and alone has the `settings`."""
    with ExitStack() as stack:
        first = stack.enter_context(Broker(directory / "1", **settings))
        alike = {"joins": first, "replicas": settings.get("replicas", 1)}
        if alike["replicas"] == 1:  # So that the coordinators are on the node that no test kills.
            Outsider(first.address).await_coordinators()
        yield first, *(stack.enter_context(Broker(directory / str(node), node=node, **alike)) for node in (2, 3))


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
        "quota.window.num": 2,
    }


if __name__ == "__main__":
    serve(Broker, USUAL_PORT, missing_tools(), lambda broker: f"Kafka is listening on {broker.address}")
