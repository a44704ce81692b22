"""What steps do with Polars. Each module imports it, so each is itself imported only where it is needed.

Speed: some data takes the speed of rows even where `flowlet plan` says "on frames". That holds for times that are text,
floats or local times in a zone other than UTC, for keys that are not integers, text, bytes or booleans, and for
aggregates of what is not a number. A typed record is first turned into a row of a frame, which costs more than a simple
Python function does. Late records and dead letters are whole rows, so they make the source read every column that has
not been selected away. The search for the rows that an expression fails on holds the event loop.

Results: windows give what the rows would, with the same late records and dead letters. Sums of integers are exact at
any size, None is passed over, and NaN is above every number. A window's state is the same on both paths, so a job can
go on with records after a backfill of frames. A filter takes null as false. An expression that can work for no row,
such as one with a misspelt column, fails the job whatever `on_error` says. In a dict a time has microseconds at most,
and one that Python cannot hold, such as a day in the year 10000, becomes text.

Sizes: for `batch_size` and `capacity`, 32 rows count as one record, so by default a frame has at most 32,768 rows.
`capacity_bytes` holds as always. A step takes as many rows at once as it gets through in about a millisecond. Polars
starts a thread for each core, but each of several workers gets only one, unless POLARS_MAX_THREADS is set.

Checkpoints: frames in flight are stored with only the columns that were read. After a crash, a changed flow that needs
other columns is therefore refused. Adding dead letters or `.late` is accepted, and those that come from the stored
frames lack the columns that were not read.
"""
