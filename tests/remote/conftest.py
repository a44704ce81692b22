from uuid import uuid4

import pytest

from tests.java import skip_unless_ci

from .minio import BUCKET, MISSING, Minio, find_minio, login


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if (program := find_minio()) is None:
        skip_unless_ci(MISSING)
    with Minio(program, tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    """The URL of an empty prefix, with the login for it in the environment."""
    for name, value in login(minio.port).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid4().hex}"


@pytest.fixture
def folder(tmp_path):
    return (tmp_path / "remote").as_uri()


@pytest.fixture(params=["s3", "folder"])
def url(request):
    return request.getfixturevalue(request.param)
