"""Opens a store's LMDB file, and seals its values with a checksum."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from zlib import crc32

import lmdb

from flowlet.core.errors import StateError

from .addresses import Span

FILE_NAME = "state.mdb"
_RESTORE = "Restore the directory from a backup or a savepoint"

# The map is only address space. Where that is limited, it starts smaller and grows.
_MAP_SIZES = (1 << 40, 1 << 28)
# Room for some sixty readers at once.
_FIRST_READERS_BYTES = 4096
# How each of the first two pages starts: a page's head, the file's, two trees, the last page and the transaction.
_HEADER = struct.Struct("@NHHI IIPN IHH5N IHH5N NN")


def map_file(
    path: Path, *, readonly: bool = False, lock: bool = True, ahead: bool = False, sync: bool = True
) -> lmdb.Environment:
    """Reading `ahead` speeds up large values that are not in the page cache, and slows down scattered small ones."""

    def with_map(size: int) -> lmdb.Environment:
        return lmdb.open(
            str(path),
            size,
            subdir=False,
            readonly=readonly,
            lock=lock,
            readahead=ahead,
            sync=sync,
            mode=0o600,
            lib_version=0,
        )

    if lock:
        _reserve_readers(Path(f"{path}-lock"))
    try:
        return with_map(_MAP_SIZES[0])
    except lmdb.MemoryError:
        return with_map(_MAP_SIZES[1])


def _reserve_readers(table: Path) -> None:
    """LMDB would map a hole, and die of SIGBUS on a full disk.

    A table that may be in use is not opened, since closing it would drop this process's locks on it.
    """
    if not table.exists() or table.stat().st_size < _FIRST_READERS_BYTES:
        with open(table, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(bytes(_FIRST_READERS_BYTES))


def open_environment(path: Path, *, readonly: bool = False, lock: bool = True, ahead: bool = False) -> lmdb.Environment:
    """Opens a file that exists, after the checks that cost nothing."""
    if path.stat().st_size == 0:  # LMDB would take it for a new store.
        raise StateError(f"{path} is empty, which a store never is. {_RESTORE}")
    try:
        environment = map_file(path, readonly=readonly, lock=lock, ahead=ahead)
    except (lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.CorruptedError) as error:
        raise damaged(path, str(error)) from error
    except (OSError, lmdb.Error) as error:
        raise StateError(f"cannot open {path}: {error}") from error
    if bytes_in_use(environment) > path.stat().st_size:  # LMDB would die of SIGBUS on the first page past the end.
        environment.close()
        raise StateError(f"{path} is truncated. {_RESTORE}")
    if not _headers_agree(path, environment):
        environment.close()
        raise damaged(path, "its two headers are not of consecutive transactions")
    return environment


def _headers_agree(path: Path, environment: lmdb.Environment) -> bool:
    """LMDB takes the one with the higher number unchecked, so a flipped bit would undo the last checkpoint.

    A change by exactly two still passes, and brings back the checkpoint before the last.
    """
    newest, page_size = environment.info()["last_txnid"], environment.stat()["psize"]
    with path.open("rb") as file:
        pages = file.read(2 * page_size)
    even, odd = (_HEADER.unpack_from(pages, start)[-1] for start in (0, page_size))
    written_meanwhile = environment.info()["last_txnid"] != newest
    return written_meanwhile or (even % 2 == 0 and abs(even - odd) == 1)


def bytes_in_use(environment: lmdb.Environment) -> int:
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def sync_whole(environment: lmdb.Environment, path: Path) -> None:
    os.truncate(path, bytes_in_use(environment))  # LMDB leaves out last pages that it both took and freed.
    environment.sync(True)


def sealed(address: bytes, value: bytes) -> bytes:
    return crc32(value, crc32(address)).to_bytes(4) + value


def unsealed(path: Path, address: bytes, stored: bytes) -> bytes:
    value = stored[4:]
    if stored[:4] != crc32(value, crc32(address)).to_bytes(4):
        raise damaged(path, f"the entry {address.hex()} fails its checksum")
    return value


def apply_sealed(
    transaction: "lmdb.Transaction[bytes]",
    cleared: Iterable[Span],
    deleted: Iterable[bytes],
    puts: Iterable[tuple[bytes, bytes]],
) -> None:
    cursor = transaction.cursor()
    for start, stop in cleared:
        cursor.set_range(start)
        while start <= cursor.key() < stop:
            cursor.delete()
    for address in deleted:
        transaction.delete(address)
    transaction.cursor().putmulti(puts)


def require_all_entries(path: Path, transaction: lmdb.Transaction, found: int) -> None:
    """LMDB keeps a count apart from its pages, and never compares the two."""
    if found != (counted := transaction.stat()["entries"]):
        raise damaged(path, f"its pages hold {found:,} entries, and should hold {counted:,}")


def check_pages(path: Path) -> None:
    """Walks the file in Python, because LMDB itself may abort the process on a damaged page."""
    from lmdb.verify import VerifyError, verify

    try:
        problems = verify(str(path), subdir=False)  # type: ignore[no-untyped-call]
    except VerifyError as error:
        problems = [str(error)]
    if problems:
        raise damaged(path, "; ".join(problems[:3]))


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def missing(path: Path, address: bytes) -> StateError:
    return damaged(path, f"the entry {address.hex()} is missing")


def damaged(path: Path, how: str) -> StateError:
    return StateError(f"{path} is damaged: {how}. {_RESTORE}")
