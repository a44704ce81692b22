"""Sources and sinks over files.

What follows holds for JsonLinesSource, CsvSource and LinesSource alike.

Paths:

- A folder means all files below it. A pattern may have `*`, `?`, `[...]`, `**`, `{a,b}` and `{01..31}`, but a name that
  exists is taken as it is. Both are expanded at each start, skip hidden files, and without `follow` must match a file.
- A file with several names, through links or linked folders, is read once. Pipes and devices are refused.
- Each file is a split with its own watermark, and the backlog counts bytes on disk.

Content:

- `encoding` is any of Python's, such as "utf-16" for Excel's Unicode text. A BOM is dropped. Bytes that are not text
  fail the job, except for UTF-8 in JsonLinesSource and LinesSource, where the line follows `on_error`.
- NUL bytes at a file's start are passed over. A log gets those when it is truncated under a writer that keeps its
  offset.
- A compressed file that is cut short or damaged fails the job. Checksums come at the end of a frame, so the records
  before the failure have been emitted by then. They are optional in .zst and .lz4 files, and .lzma has none.
- Each compressed file that is partly read keeps its decompressor's window in memory, which is 8 MiB for xz by default.

Resuming:

- A position is an offset and a checksum of the 256 bytes before it, so changes further back go unnoticed.
- A compressed file is decompressed again from the beginning of the frame that holds its offset.
- Files are known by their path below the pattern's fixed part, so a folder can be moved, or uploaded and read by its
  URL.
- Links may be added, removed or pointed elsewhere, as long as `path` still matches each file under some name.

Following:

- The folder must exist, but the file need not. `poll_interval` is the pause between two looks.
- A line is whole once it has its line break, and a CSV record once its quotes are closed too. The end of a compressed
  frame also ends a line, so move a file whose frames end within lines into place only once it is whole.
- A file that is renamed within its folder, or to a name that `path` matches, is read on, also if it still grows. Once
  it is read, it no longer holds back the watermark.
- After several rotations between two looks, the generations between are read oldest first, if `path` matches them or
  they are the file's name plus a number or date, as `app.log.2` and `app.log-20240131.gz` are.
- A new file that begins with the name and content of a followed one may be a copy in the making, so it waits until it
  has not changed for ten seconds.
- When a link is pointed elsewhere, the old target is read on and the new one from its start. A file is missed if its
  only link comes and goes between two looks.
- A file that is removed is forgotten. If it held more than was read, that follows `on_error`, with the path as the
  record.

Several workers:

- The files that are there at the first start or a rescale are dealt evenly. Later ones are spread by a checksum, and so
  are all followed files in a job without checkpoints. A sink runs in one worker, so its output stays one file.
- Without `follow`, a file that arrives during a run is read only if its worker starts again before its source has
  ended.
- With `follow`, only the first 512 bytes count towards the first line, so files with a longer header go to one worker.
- The next generation of a log may go to another worker, so order holds only within a generation.
- Workers see a new file up to `poll_interval` apart, and the watermark may move meanwhile. Allow for that in `delay`.
- A file with no whole first line holds back the watermark in every worker. It is missed if it gets that line and leaves
  the reach of `path` between two looks, unless its new name is the old one plus a number or date.
- To turn `follow` on, start the job once with one worker. To turn it off, use `drop_state`.

URLs:

- `s3://logs/day` means the object `day` if there is one, and otherwise all under `day/`. A key is written as the store
  lists it, so `%20` is those three characters. `?` and `#` are refused, since they may hold a token.
- An object that is replaced or removed during a run fails the job. An outage or expired login is waited out, except at
  the start.
- Each worker makes one request at a time, reads up to 4 MiB ahead, and keeps about 32 MiB of what it has fetched.
- A `file://` URL is a path on this machine, with `%20` for a space, and needs no extra.
"""

from .csv_sink import CsvSink
from .csv_source import CsvSource
from .json_lines import JsonLinesSink, JsonLinesSource
from .lines import LinesSource

__all__ = ["CsvSink", "CsvSource", "JsonLinesSink", "JsonLinesSource", "LinesSource"]
