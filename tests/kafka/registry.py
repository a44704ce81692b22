"""A stand-in for the Confluent Schema Registry on 127.0.0.1. confluent-kafka's client talks to it too.

Also short ways to write schemas, and a decoder and an encoder that need no broker.

With FLOWLET_TEST_REGISTRY=URL, the tests of test_avro.py that inject no faults use a real registry instead.
"""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import orjson

from flowlet.connectors.kafka.avro import AvroDecoder, AvroEncoder
from flowlet.connectors.outages import Health
from tests.java import HOST


def record(name, **fields):
    """A field's type, or a pair of its type and its default."""
    described = [
        {"name": field, **(dict(zip(["type", "default"], kind)) if isinstance(kind, tuple) else {"type": kind})}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "shop", "fields": described}


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def enum(name, *symbols, **more):
    return {"type": "enum", "name": name, "namespace": "shop", "symbols": list(symbols), **more}


def fixed(name, size, **more):
    return {"type": "fixed", "name": name, "namespace": "shop", "size": size, **more}


def array(items):
    return {"type": "array", "items": items}


def mapping(values):
    return {"type": "map", "values": values}


def failure(code, message):
    return int(str(code)[:3]), {"error_code": code, "message": message}


class Registry:
    def __init__(self):
        self.authorization = None
        """The header that it demands."""
        self.fault = None
        """A status and a body with which it answers everything, or "hang up"."""
        self.answering = threading.Event()
        self.answering.set()
        self.requests = []
        self._schemas = []
        self._subjects = {}
        self._server = ThreadingHTTPServer((HOST, 0), _Handler)
        self._server.registry = self
        self.url = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def add(self, subject, schema, references=()):
        """Returns the header of its messages. A reference is a name, a subject and a version."""
        body = {"schema": orjson.dumps(schema).decode()}
        if references:
            body["references"] = [dict(zip(["name", "subject", "version"], each)) for each in references]
        return b"\0" + self.answer("POST", ["subjects", subject, "versions"], body)[1]["id"].to_bytes(4)

    async def decode(self, message, **options):
        decoder = AvroDecoder(self.url, **options)
        await decoder._fetch(decoder._missing([message]), Health(lambda problem: None))
        return decoder._decode(message)

    async def encode(self, subject, value):
        """By the subject's latest schema."""
        return (await AvroEncoder(self.url, subject=subject)._open(None, "value"))(value)

    def answer(self, method, path, body):
        match method, path:
            case "GET", ["subjects"]:
                return 200, list(self._subjects)
            case "GET", ["schemas", "ids", number]:
                known = 0 < int(number) <= len(self._schemas)
                return (200, self._schemas[int(number) - 1]) if known else failure(40403, "Schema not found")
            case "POST", ["subjects", subject, "versions"]:
                if body not in self._schemas:
                    self._schemas.append(body)
                if body not in self._subjects.setdefault(subject, []):
                    self._subjects[subject].append(body)
                return 200, {"id": self._schemas.index(body) + 1}
            case _, ["subjects", subject, *_] if subject not in self._subjects:
                return failure(40401, f"Subject '{subject}' not found.")
            case "POST", ["subjects", subject]:
                if body not in self._subjects[subject]:
                    return failure(40403, "Schema not found")
                return self._version(subject, self._subjects[subject].index(body) + 1)
            case "GET", ["subjects", subject, "versions", version]:
                return self._version(subject, len(self._subjects[subject]) if version == "latest" else int(version))
        return failure(404, "HTTP 404 Not Found")

    def _version(self, subject, version):
        schema = self._subjects[subject][version - 1]
        return 200, {"subject": subject, "version": version, "id": self._schemas.index(schema) + 1, **schema}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, path = self.server.registry, urlsplit(self.path).path
        sent = orjson.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        registry.requests.append(path)
        registry.answering.wait()
        if (fault := registry.fault) == "hang up":
            return
        if registry.authorization not in (None, self.headers["Authorization"]):
            fault = failure(401, "Unauthorized")
        # As the real one does, it leaves out the default type.
        schema = {name: value for name, value in sent.items() if value and value != "AVRO"}
        status, body = fault or registry.answer(self.command, [unquote(part) for part in path.split("/")[1:]], schema)
        data = body if isinstance(body, bytes) else orjson.dumps(body)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
