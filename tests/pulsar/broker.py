"""Apache Pulsar standalone from its Maven artifacts, on 127.0.0.1. As a program it runs until it is interrupted.

`.venv/bin/python -m tests.pulsar.broker` runs it with deduplication on and no topics, and prints its two addresses.
`make test` starts its own broker. Without Java or Maven it skips the Pulsar tests, and with CI=true it fails.
`make soak` adds a hundred kills of a worker, kills of the broker, minutes between two chunks, and brokers with
authentication, transactions, a TTL and a quota.
"""

from pathlib import Path

from tests.java import HOST, JavaServer, free_ports, missing_java, serve

POM = Path(__file__).with_name("pom.xml")
USUAL_PORT = 6650

_OPENED = ["java.io", "java.nio", "sun.net", "sun.nio.ch", "jdk.internal.platform", "jdk.internal.misc"]


class Broker(JavaServer):
    """A broker and its bookie in one process, with their metadata in RocksDB."""

    ready = b"setup completed"

    def __init__(self, directory, *, port=0, **settings):
        super().__init__(directory, POM)
        port, web_port, bookie_port = free_ports(port, 0, 0)
        self.url, self.admin_url = f"pulsar://{HOST}:{port}", f"http://{HOST}:{web_port}"
        settings = {"brokerServicePort": port, "webServicePort": web_port, **_BROKER, **_BOOKIE, **settings}
        self.arguments = [
            *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
            "--add-opens=java.management/sun.management=ALL-UNNAMED",
            # Native libraries are unpacked there, and a killed server does not remove them.
            f"-Djava.io.tmpdir={self.directory}",
            "-Dslf4j.provider=org.slf4j.simple.SimpleServiceProvider",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-Dorg.slf4j.simpleLogger.log.org.apache.pulsar.PulsarStandalone=debug",
            "org.apache.pulsar.PulsarStandaloneStarter",
            f"--config={self.write_settings('standalone.conf', settings)}",
            f"--metadata-dir={self.directory / 'metadata'}",
            f"--bookkeeper-dir={self.directory / 'bookie'}",
            f"--bookkeeper-port={bookie_port}",
            "--no-functions-worker",
            "--no-stream-storage",
        ]


_BROKER = {
    "clusterName": "standalone",
    "bindAddress": HOST,
    "advertisedAddress": HOST,
    "managedLedgerDefaultEnsembleSize": 1,
    "managedLedgerDefaultWriteQuorum": 1,
    "managedLedgerDefaultAckQuorum": 1,
    "managedLedgerCacheSizeMB": 32,
    "defaultNumberOfNamespaceBundles": 1,
    "loadBalancerEnabled": "false",
    "brokerDeduplicationEnabled": "true",
    "allowAutoTopicCreation": "false",
    "brokerDeleteInactiveTopicsEnabled": "false",
    # Ledgers are short, so that tests cross their ends and see them deleted.
    "managedLedgerMaxEntriesPerLedger": 50,
    "managedLedgerMinLedgerRolloverTimeMinutes": 0,
    "managedLedgerDefaultMarkDeleteRateLimit": 0,
    "brokerDeduplicationEntriesInterval": 10,
}

_BOOKIE = {
    "listeningInterface": "lo",
    "allowLoopback": "true",
    "allowEphemeralPorts": "true",
    "nettyMaxFrameSizeBytes": (5 << 20) + (10 << 10),
    # The journal survives a kill of the process without a sync.
    "journalSyncData": "false",
    "journalWriteData": "true",
    "journalPreAllocSizeMB": 1,
    "ledgerStorageClass": "org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage",
    "dbStorage_writeCacheMaxSizeMb": 16,
    "dbStorage_readAheadCacheMaxSizeMb": 8,
    "diskUsageThreshold": 0.999,
    "diskUsageWarnThreshold": 0.99,
}


if __name__ == "__main__":
    serve(
        Broker, USUAL_PORT, missing_java("Pulsar"), lambda broker: f"Pulsar is at {broker.url} and {broker.admin_url}"
    )
