"""The fixtures of remotes and of several workers hold what they claim to."""

import json
import pickle

import msgspec
import pytest

from flowlet.store.addresses import COLD, JOURNAL
from tests.format_2.reading import Stored, stores_in
from tests.format_2.workers import DEALT, SPLITS

CLAIM = b"flowlet claim\n"
EXCHANGES = ["send keyed to previous", "send partials of keyed to tumbling", "send partials of keyed to sessions"]


def log_of(remote):
    """The number of claims, and each segment's frames."""
    objects = [path.read_bytes() for path in sorted((remote / "log").iterdir())]
    return objects.count(CLAIM), [list(frames_in(data[4:])) for data in objects if data != CLAIM]


def frames_in(body):
    while body:
        end = 8 + int.from_bytes(body[:8])
        yield body[8:end]
        body = body[end:]


def test_the_remote_has_claims_a_base_and_parts_and_each_kind_of_change(unpacked):
    claims, segments = log_of(unpacked("remote") / "remote")
    headers = [json.loads(header) for header, *_ in segments]
    assert claims == 2 and headers[-1]["base"]["count"] > 1 and any(header["parts"] for header in headers)
    assert {header["format"] for header in headers} == {2}
    changes = [msgspec.msgpack.decode(frame) for _, *frames in segments for frame in frames]
    assert [any(kind) for kind in zip(*changes)] == [True] * 3


def test_the_cache_is_ahead_of_its_remote(unpacked):
    cache, last = Stored(unpacked("remote") / "state"), json.loads(log_of(unpacked("remote") / "remote")[1][-1][0])
    transactions = [address.hex() for address in cache.values if address.startswith(b"rt")]
    assert last["transaction"] in transactions[:-1] and last["checkpoint"] < cache.manifest["checkpoint"]
    assert json.loads(cache.values[b"r"])["log_id"] == last["log_id"]


def test_each_worker_has_packets_of_which_its_peer_has_taken_a_part(unpacked):
    own, *workers = stores_in(unpacked("workers"))
    assert not own.steps and own.manifest["layout"]["workers"] == 2
    assert [each.manifest["worker"] for each in workers] == [[0, 2], [1, 2]]
    for sender, receiver in (workers, workers[::-1]):
        for name in EXCHANGES:
            [sent], [taken] = sender.steps[name]["outgoing"], receiver.steps[name]["incoming"]
            assert sent["first"] <= taken["next"] < sent["next"]
            entries = [entry for packet in sender.section(name, b"x") for entry in pickle.loads(packet)]
            assert any(type(entry) is bytes for entry in entries[taken["entry"] :])
        assert any(receiver.steps[name]["incoming"][0]["entry"] for name in EXCHANGES)


def test_workers_have_state_splits_of_both_kinds_and_the_sinks_of_one_that_is_gone(unpacked):
    own, *workers = stores_in(unpacked("workers"))
    assert own.manifest["layout"]["dealt"]["shards"].keys() == set(DEALT)
    read = [each.memo("shards")[0].keys() for each in workers]
    assert read[0] | read[1] == set(SPLITS) and all(splits - set(DEALT) for splits in read)
    for each in workers:
        assert ("previous", "state", "values") in each.tables(COLD) & each.tables(JOURNAL)
        assert "//by name" in each.positions("files")
    assert workers[0].section("previous out", b"w")


def test_workers_that_follow_files_have_their_notes(unpacked):
    for each in stores_in(unpacked("workers_followed"))[1:]:
        assert {split.split("#")[0] for split in each.positions("logs")} > {"//carried", "//owners"}


@pytest.mark.parametrize("worker", [0, 1])
def test_each_worker_has_a_remote_of_its_own_with_packets(worker, unpacked):
    folder = unpacked("workers_remote")
    [remote] = folder.glob(f"remote/workers/*/{worker}")
    claims, segments = log_of(remote)
    assert claims > 1 and json.loads(segments[-1][0])["base"]["count"] and not (folder / "state").exists()
    manifest = json.loads(dict(msgspec.msgpack.decode(segments[-1][-1])[2])[b"m"][4:])
    assert all(end["first"] < end["next"] for name in EXCHANGES for end in manifest["steps"][name]["outgoing"])


def test_the_savepoint_has_the_journals_of_several_workers(unpacked):
    folder = unpacked("workers_savepoint")
    savepoint = Stored(folder / "savepoint")
    assert "layout" not in savepoint.manifest and savepoint.steps["previous"]["rescaled"]
    assert log_of(folder / "remote")[1] and not (folder / "state").exists()
