"""Nexmark, the auction benchmark: queries 0 to 8 and 11 for flowlet, Flink SQL and DuckDB, on one seeded stream."""
