"""A job goes on from its remote, whatever has become of its directory."""

import os
import shutil

from tests.helpers import until

from .parts import Service, objects


async def test_a_job_goes_on_from_an_empty_directory(tmp_path, url):
    async with Service(tmp_path / "a", url) as first:
        await first.send((1, "one"), (2, "two"))
        await first.crash()
    shutil.rmtree(tmp_path / "a")
    async with Service(tmp_path / "b", url, first.target) as second:
        await second.send((2, "deux"))
        assert await second.rows() == {1: "one", 2: "deux"}
    assert first.target.items == [(1, "one"), (2, "two"), (2, "deux")]


async def test_the_remote_stays_small_under_churn_and_keeps_state_that_left_memory(tmp_path, url):
    expected = {}
    async with Service(tmp_path / "a", url, cache_bytes=1 << 20) as service:
        for _ in range(12):
            expected |= {key: os.urandom(20_000) for key in range(150)}
            await service.send(*expected.items())
        await service.rows()
        await until(lambda: sum(objects(url).values()) < 30 << 20)
    assert service.job._supervisor.observer.remote.uploaded_bytes > 60 << 20
    async with Service(tmp_path / "b", url, service.target) as again:
        assert await again.rows() == expected
