"""Writes Parquet files, and drives a ParquetSource as a job does."""

import polars as pl

from tests.files.parts import Context as FileContext


class Context(FileContext):
    def __init__(self, positions=None, limit=1024, columns=None):
        super().__init__(positions, limit)
        self.columns, self.backlogs, self.watermarks = columns, [], {}

    def owns(self, split):
        return True

    def report_backlog(self, backlog):
        self.backlogs.append(dict(backlog))

    def watermark_ms(self, split):
        return self.watermarks.get(split)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(columns).write_parquet(path)
    return path


async def chunks_of(source, context=None, most=None, each=lambda chunk: None):
    context, chunks = context or Context(), []
    try:
        await source.open(context)
        async for chunk in source.read(context):
            context.positions[chunk.split] = chunk.position
            chunks.append(chunk)
            each(chunk)
            if len(chunks) == most:
                break
    finally:
        await source.close()
    return chunks


def rows_in(chunks):
    return [row for chunk in chunks for row in (chunk.records if chunk.frame is None else chunk.frame.to_dicts())]


async def rows_of(source, context=None, most=None):
    return rows_in(await chunks_of(source, context, most))
