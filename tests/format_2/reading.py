"""Looks into a store, for the tests of what the fixtures hold."""

import pickle
import pickletools
from collections import Counter

from flowlet.checkpoint.inspection import entries
from flowlet.checkpoint.manifest import batches_in, positions_in, read_manifest
from flowlet.state import codec
from flowlet.store import addresses
from flowlet.store.image import open_image


class Stored:
    """A copy in memory."""

    def __init__(self, directory):
        with open_image(directory) as image:
            self.manifest, self.values = read_manifest(image), dict(image.scan())
        self.steps = self.manifest["steps"]

    def scan(self, span):
        return ((address, value) for address, value in self.values.items() if span.start <= address < span.stop)

    def section(self, step, section):
        return [value for _, value in self.scan(addresses.span_of(addresses.step(self.steps[step]["id"], section)))]

    def tables(self, section):
        """`(step, name, kind)` of those with entries on disk, or of those with a journal."""
        names = {step["id"]: name for name, step in self.steps.items()}
        found = {(int.from_bytes(at[1:5]), at[6:10]) for at in self.values if at[:1] + at[5:6] == b"s" + section}
        return {(names[step], *self.steps[names[step]]["tables"][int.from_bytes(table)]) for step, table in found}

    def table(self, step, table):
        return [(each.key, each.value) for each in entries(self, step, self.steps[step]) if each.table == table]

    def values_of(self, step, table):
        return [value for _, value in self.table(step, table)]

    def sizes(self):
        return Counter((name, each.table) for name, step in self.steps.items() for each in entries(self, name, step))

    def positions(self, step):
        return dict(positions_in(self, step, self.steps[step]))

    def memo(self, step):
        return pickle.loads(self.section(step, addresses.MEMO)[0])

    def queued(self, receiver):
        channels = [channel for channel in self.manifest["channels"] if channel["id"][3] == receiver]
        blobs = [batch["blob"] for channel in channels for batch in batches_in(channel)]
        return [codec.decode(self.values[addresses.blob(blob)], receiver) for blob in blobs]

    def transactions(self, sink):
        return [each for each in self.steps[sink]["outbox"]["shipments"] if each["batches"]]

    def texts(self):
        pickles = (value for address, value in self.values.items() if address[:1] in b"bs")
        return {text for data in pickles for text in texts_in(data)}


def texts_in(data):
    for _, argument, _ in pickletools.genops(data):
        if isinstance(argument, str):
            yield argument
        elif isinstance(argument, bytes) and argument.startswith(pickle.PROTO + b"\x05"):
            yield from texts_in(argument)


def stores_in(folder):
    return [Stored(path.parent) for path in sorted(folder.rglob("state.mdb"))]
