"""Names as parts of a URL."""

import re

_UNSAFE = re.compile(rb"[^A-Za-z0-9._-]|^\.")


def to_id(name: str) -> str:
    """Like percent-encoding with ~ for %, since servers and proxies decode %2F, and clients resolve `..`."""
    return _UNSAFE.sub(lambda match: b"~%02X" % match[0][0], name.encode(errors="surrogatepass")).decode()
