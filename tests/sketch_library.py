"""Apache DataSketches has no wheels for the newest Pythons."""

import sys

import pytest

needs_datasketches = pytest.mark.skipif(sys.version_info >= (3, 14), reason="datasketches has no wheel for this Python")
