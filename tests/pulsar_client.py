"""Pulsar's client comes only as wheels, and the newest Python has none."""

import sys

import pytest


def need_pulsar_client():
    if sys.version_info >= (3, 15):
        pytest.importorskip("pulsar", reason="pulsar-client has no wheel for this Python")
