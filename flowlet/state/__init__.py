"""Keyed state, its encoding, and the LMDB store under it."""
