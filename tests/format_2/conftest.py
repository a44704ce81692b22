from functools import cache

import pytest

from tests.format_2.archives import unpack


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Gives a fixture's folder by its name, for tests that only read."""

    @cache
    def folder_of(name):
        unpack(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return folder_of
