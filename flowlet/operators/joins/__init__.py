"""The operators behind `join`, `interval_join` and `asof_join`."""
