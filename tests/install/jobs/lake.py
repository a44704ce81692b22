import polars as pl

from flowlet import Flow
from flowlet.connectors.parquet import ParquetSink, ParquetSource

flow = Flow("lake")
sales = flow.source(ParquetSource("in.parquet")).filter(pl.col("cents") > 100)
sales.with_columns(double=pl.col("cents") * 2).sink(ParquetSink("lake"), name="out")
