"""Tools for testing flows."""
