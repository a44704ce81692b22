"""Cuts a stream of bytes into lines of a limited length."""

from flowlet import ConnectorError

Failure = tuple[bytes, Exception]

_SHOWN_BYTES = 100


class LineCutter:
    def __init__(self, max_line_bytes: int, origin: str) -> None:
        self.unfinished = bytearray()
        """The start of a line whose end has not come."""
        self._max_line_bytes = max_line_bytes
        self._origin = origin
        self._skipping = False

    def feed(self, data: bytes) -> tuple[list[bytes], list[Failure]]:
        """The lines that `data` completes. One that is too long fails at once, and the rest of it is thrown away."""
        if self._skipping:
            _, ended, data = data.partition(b"\n")
            self._skipping = not ended
        end, lines, failures = data.rfind(b"\n") + 1, [], []
        if end:
            block = b"".join((self.unfinished, data[:end]))
            self.unfinished.clear()
            lines = block.replace(b"\r\n", b"\n").split(b"\n")[:-1]
            if len(block) > self._max_line_bytes:
                failures = [self._too_long(line) for line in lines if len(line) > self._max_line_bytes]
                lines = [line for line in lines if len(line) <= self._max_line_bytes]
        self.unfinished += data[end:]
        if len(self.unfinished) - self.unfinished.endswith(b"\r") > self._max_line_bytes:
            failures.append(self._too_long(self.unfinished))
            self.unfinished.clear()
            self._skipping = True
        return lines, failures

    def _too_long(self, line: bytes | bytearray) -> Failure:
        return bytes(line[:_SHOWN_BYTES]), ConnectorError(
            f"a line from {self._origin} has more than {self._max_line_bytes} bytes: "
            "raise max_line_bytes, or set on_error to pass over such lines"
        )
