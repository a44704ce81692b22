"""A real process, real files and SIGKILL."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from flowlet import Checkpoints, Job, StateError
from tests.checkpoints.killing import READY, kill_until_finished, live, worker
from tests.checkpoints.worker import PHASES, WINDOW_MS, build
from tests.helpers import read_json_lines, until, write_json_lines

WORKER = "tests.checkpoints.worker"
MODES = ["unaligned", "aligned", "at_least_once"]


class Audit:
    def __init__(self, folder, size, random):
        self.folder = folder
        self.records = [
            {"id": i, "key": random.randrange(40), "ts": 10 * i + random.randrange(900)} for i in range(size)
        ]
        self.published = {"records.jsonl": b"", "windows.jsonl": b""}
        write_json_lines(folder / "in.jsonl", self.records)

    def files_have_only_grown(self):
        for name, before in self.published.items():
            path = self.folder / name
            self.published[name] = path.read_bytes() if path.exists() else b""
            assert self.published[name].startswith(before)

    def output_is_complete(self, exact):
        self.files_have_only_grown()
        sums, per_key = Counter(), Counter(record["key"] for record in self.records)
        for record in self.records:
            sums[record["key"], record["ts"] // WINDOW_MS * WINDOW_MS] += record["id"]
        records, windows = (read_json_lines(self.folder / name) for name in self.published)
        ids, numbers = sorted(r["id"] for r in records), sorted((r["key"], r["nth"]) for r in records)
        expected_numbers = sorted((key, nth + 1) for key, total in per_key.items() for nth in range(total))
        if exact:
            assert ids == list(range(len(self.records)))
            assert numbers == expected_numbers
            assert sorted(windows) == sorted([*window, total] for window, total in sums.items())
        else:
            assert set(ids) == set(range(len(self.records)))
            assert set(numbers) >= set(expected_numbers)
            found = {(key, start): total for key, start, total in windows}
            assert all(found[window] >= total for window, total in sums.items())


def kill_in_every_phase(audit, mode, random):
    words = []
    for phase in PHASES:
        # The first call of `sealed` in a new directory only creates the store, so "encoding" goes first.
        nth = 1 if phase == "reopening" else random.randint(2, 3)
        killed, said = live(WORKER, audit.folder, mode, phase, nth)
        assert killed and said[-1] == phase
        audit.files_have_only_grown()
        words += said
    return words


@pytest.mark.parametrize("mode", ["unaligned", "aligned", pytest.param("at_least_once", marks=pytest.mark.soak)])
def test_kills_in_every_phase_and_at_random_keep_the_modes_guarantee(tmp_path, mode):
    random = Random(mode)
    audit = Audit(tmp_path, 20_000, random)
    words = kill_in_every_phase(audit, mode, random)
    assert ("restored" in words) == (mode == "unaligned")
    delays = [random.uniform(0, 0.25) for _ in range(3)]
    for _ in kill_until_finished(WORKER, tmp_path, mode, "throttled", delays=delays):
        audit.files_have_only_grown()
    assert audit.published["records.jsonl"]
    assert not live(WORKER, tmp_path, mode, "free")[0]
    audit.output_is_complete(exact=mode != "at_least_once")


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mode", MODES)
def test_kills_until_the_end_of_the_input_keep_the_modes_guarantee(tmp_path, mode, seed):
    random = Random(seed)
    audit = Audit(tmp_path, 50_000, random)
    for _ in range(3):
        kill_in_every_phase(audit, mode, random)
    # The delays grow, so that a slow machine also gets to the end.
    delays = (random.uniform(0, 0.4 + kills / 200) for kills in count())
    for _ in kill_until_finished(WORKER, tmp_path, mode, "throttled", delays=delays):
        audit.files_have_only_grown()
    audit.output_is_complete(exact=mode != "at_least_once")


def test_a_full_disk_fails_checkpoints_and_loses_nothing(tmp_path):
    audit = Audit(tmp_path, 20_000, Random(0))
    _, said = live(WORKER, tmp_path, "unaligned", "full_disk")
    assert said == [READY, "unhealthy", "unhealthy", "unhealthy", "running", "recovered"]
    live(WORKER, tmp_path, "unaligned", "free")
    audit.output_is_complete(exact=True)


async def test_a_second_process_is_refused_with_the_holders_pid_until_the_holder_dies(tmp_path):
    audit = Audit(tmp_path, 20_000, Random(0))
    with worker(WORKER, tmp_path, "unaligned", "throttled") as holder:
        await until((tmp_path / "records.jsonl").exists)
        with pytest.raises(StateError, match=f"in use by process {holder.pid}"):
            await build(tmp_path, 0).run(checkpoints=Checkpoints(tmp_path / "state"))
        holder.kill()
        async with Job(build(tmp_path, 0), checkpoints=Checkpoints(tmp_path / "state", lock_timeout=30)) as standby:
            await standby.wait()
    audit.output_is_complete(exact=True)
