"""The operators behind `window`."""
