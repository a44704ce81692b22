"""Encoded changes on their way to the store."""

from .addresses import Span


class Changes:
    """Kept until they are durable, so a failed checkpoint loses none: the next one adds its own to them."""

    def __init__(self) -> None:
        # Spans are cleared first. A value of None deletes its address.
        self.cleared: list[Span] = []
        self.values: dict[bytes, bytes | None] = {}
        self.bytes_put = 0
        self._bytes_replaced = 0

    def __bool__(self) -> bool:
        return bool(self.cleared or self.values)

    @property
    def bytes_pending(self) -> int:
        return self.bytes_put - self._bytes_replaced

    def put(self, address: bytes, value: bytes) -> None:
        self.delete(address)
        self.values[address] = value
        self.bytes_put += len(value)

    def put_all(self, addresses: list[bytes], values: list[bytes]) -> None:
        """For addresses that are seldom pending already: what they replace still counts as pending."""
        self.values.update(zip(addresses, values))
        self.bytes_put += sum(map(len, values))

    def delete(self, address: bytes) -> None:
        self._bytes_replaced += len(self.values.get(address) or b"")
        self.values[address] = None

    def clear(self, span: Span) -> None:
        self.cleared.append(span)
        for address in [address for address in self.values if span.start <= address < span.stop]:
            del self.values[address]

    def reset(self) -> None:
        self.cleared = []
        self.values = {}
        self.bytes_put = self._bytes_replaced = 0
