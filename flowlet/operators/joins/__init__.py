"""The operators behind `join` and `interval_join`."""
