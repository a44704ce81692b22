"""The operators behind tables."""
