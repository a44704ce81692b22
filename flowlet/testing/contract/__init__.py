"""The checks that every connector should pass."""
