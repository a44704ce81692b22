"""A stand-in for the Confluent Schema Registry on 127.0.0.1. confluent-kafka's client talks to it too."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import orjson

from tests.java import HOST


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
