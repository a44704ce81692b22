"""A job that backfills from Parquet and goes on from Kafka."""
