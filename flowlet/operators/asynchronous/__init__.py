"""Steps that await user code."""
