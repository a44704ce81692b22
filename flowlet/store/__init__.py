"""Bytes under addresses, kept durably. Only this package knows LMDB, files and locks."""
