"""The fixtures of one process hold what they claim to."""

import pickle
import re
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from flowlet.checkpoint.manifest import unfinished_in
from flowlet.store.addresses import COLD, JOURNAL
from tests.format_2 import NAMES
from tests.format_2.parts import AGES
from tests.format_2.reading import Stored, stores_in
from tests.format_2.values import KEYS, KINDS, record_of

# By step, tables that have entries both on disk and in a journal.
TABLES = {
    "asof": ["agenda", "overflow"],
    "lasting asof": ["versions"],
    "days": ["windows"],
    "zoned": ["zones", "windows"],
    "zoned panes": ["zones", "panes"],
    "sessions": ["sessions", "earlier", "earlier pages", "expiry"],
    "session panes": ["panes", "pane spans", "pane spans pages"],
    "merging": ["ends", "event timers"],
    "clock": ["clock timers"],
    "counts": ["count queues", "panes", "seen"],
    "distinct": ["seen", "expiries"],
    "distinct by key": ["seen", "expiries"],
    "in order": ["agenda", "waiting", "waiting pages"],
    "pairs": ["state"],
    "collections": ["map numbers", "order map numbers", "order map numbers pages", "list recent", "deadlines"],
    "groups": ["rows", "members"],
}


@pytest.fixture
def stored(unpacked):
    return lambda name: Stored(unpacked(name) / "state")


@pytest.mark.parametrize("name", NAMES)
def test_it_is_of_format_2_and_names_no_module_that_is_free_to_move_and_no_path(name, unpacked):
    for store in stores_in(unpacked(name)):
        assert store.manifest["format"] == 2 and not store.manifest["finished"]
        modules = {text for text in store.texts() if re.match(r"(flowlet|connectors|tests)\.", text)}
        assert modules <= {"flowlet.state.classes", "tests.format_2.records"}
    for data in (path.read_bytes() for path in unpacked(name).rglob("*") if path.is_file()):
        assert not [folder for folder in (b"/tmp/", b"/home/", b"/Users/", b"/var/") if folder in data]


@pytest.mark.parametrize("name", ["steps", "values", "sketches"])
def test_it_has_records_in_flight_and_output_of_which_the_target_has_a_part(name, stored, unpacked):
    store = stored(name)
    assert store.queued("all") and store.queued("gate") and unfinished_in(store.steps["gate"])
    assert len(store.transactions("out")) == 2
    confirmed, _ = pickle.loads(*store.section("out", b"t"))
    assert 0 < confirmed < (unpacked(name) / "out.jsonl").stat().st_size


def test_steps_have_state_on_disk_and_in_journals(stored):
    store = stored("steps")
    both = {table[:2] for table in store.tables(COLD) & store.tables(JOURNAL)}
    assert both >= {(step, table) for step, tables in TABLES.items() for table in tables}
    assert store.table("stragglers", "stragglers") and store.table("stragglers", "queues")
    assert store.memo("hours")[1], "no scan is under way"
    assert len(store.steps["asof"]["subtasks"]) == 2


def test_steps_have_each_form_of_their_entries(stored):
    values_of = stored("steps").values_of
    assert {type(entry[3]) for entry in values_of("sessions", "sessions")} == {type(None), list, bool}
    for step, timeline in [
        ("sessions", "earlier"),
        ("session panes", "pane spans"),
        ("collections", "order map numbers"),
    ]:
        assert {type(root) for root in values_of(step, timeline)} == {tuple, list}
    assert any(overflowed for _, overflowed, _ in values_of("asof", "agenda"))
    assert any(version for _, _, version in values_of("asof", "agenda"))
    assert {look for _, _, look in values_of("lasting asof", "versions")} == {2**62 + 1}
    assert {type(times) for times in values_of("distinct by key", "seen")} == {int, list}
    assert {len(filling) for _, filling in values_of("counts", "count queues")} == {0, 1}
    assert any(front for *_, front in values_of("two stacks", "queues"))
    assert any(None in queue[1] for queue, _ in values_of("long counts", "count queues"))
    assert any(max(Counter(ends).values()) > 1 for ends in values_of("session panes", "event timers"))
    assert any(len(entry) == 3 for entry in values_of("collections", "map numbers"))
    assert {zone.key for _, _, zone in values_of("zoned", "zones")} > {"Europe/Berlin", "Asia/Kathmandu"}


def test_accumulators_have_each_kind_of_subtotal_and_bin(stored):
    def keys_in(value):
        if isinstance(value, dict):
            yield from value
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
            yield from keys_in(part)

    values_of = stored("steps").values_of
    assert set(keys_in(values_of("groups", "rows"))) >= {"float", "other", "nan", "inf", "-inf", 0, -1, -2, ...}
    assert set(keys_in(values_of("days", "windows"))) >= {0, 80_000, -80_000, 80_001, (..., 1)}


def test_values_has_each_kind_of_key_on_disk_alone_and_each_kind_of_record(stored):
    store = stored("values")
    assert {key for key, _ in store.table("cold", "state")} == set(KEYS) and len(set(KEYS)) == len(KEYS)
    assert not store.section("cold", JOURNAL) and not store.section("cold subkeys", JOURNAL)
    kinds = {type(record_of(number)) for number in range(len(KINDS))}
    assert {type(value) for value in store.values_of("cold", "state")} == kinds
    assert {type(value) for value in store.values_of("warm", "state")} == kinds
    assert {type(record) for batch in store.queued("all") for name, record in batch[0] if name == "in flight"} == kinds
    functions = {"blank", "fill", "blank_model", "fill_model", "struct", "named_tuple", "enum_by_name", "enum_by_value"}
    # The others are for Structs in columns, and for a value that is too deep.
    assert store.texts() >= {*functions, "map", "zip", "partial", "getitem"}
    frozen = [entry[1] for page in store.values_of("joined", "left") for entry in page]
    assert {type(record) for record in frozen} == {tuple, bytes, dict}


def test_service_has_ids_answers_times_of_acceptance_and_a_drift(stored):
    store = stored("service")
    assert store.manifest["time_ms"] < 1_600_000_000_000
    assert store.tables(COLD) & store.tables(JOURNAL) >= {("orders", "ids", "values"), ("replies", "answers", "values")}
    assert min(store.values_of("orders", "ids")) > AGES.total_seconds() * 1000
    assert {type(more) for more in store.values_of("orders", "expiries")} == {list, type(None)}
    for step, repeated in [("orders", {"order 0", "order 100"}), ("visits", {1, 61})]:
        batches = store.queued(step)
        assert all(origin[4] for *_, origin in batches)
        assert {each for values, *_ in batches for each, _ in values} >= repeated
    assert all(timestamps for _, timestamps, *_ in store.queued("visits"))
    watermarks, drift = store.memo("quiet")[0]
    assert watermarks == {"": 3000} and drift < 0


def test_changed_has_a_rewind_migrations_and_fills_under_way(stored):
    store = stored("changed")
    manifest = store.manifest
    assert (manifest["rewinds"], manifest["rewound"], manifest["dropped"]) == ([20_000], {"sales": 20_000}, ["counted"])
    assert manifest["migrations"] == {
        "totals": [[None, "to_cents"]],
        "sliding": [[None, "to_count"]],
        "last": [["amount", "to_cents"]],
    }
    [(_, kind, place)] = store.steps["doubled"]["fills"]
    assert kind == "rows" and place not in ("", "ff")
    assert store.steps["moved"]["fills"] == [[0, "stale", ""], [0, "rows", ""]]
    assert store.steps["sliding"]["definition"]["slices"] == "RunningTotal"
    assert any(front for *_, front in store.values_of("sliding", "queues"))


def test_sketches_has_tokens_and_sketches(stored):
    for step, table in [("running", "rows"), ("window", "windows")]:
        assert {type(each) for each in stored("sketches").values_of(step, table)} == {set, bytes}


def test_files_are_half_read(stored):
    store = stored("files")
    assert [position[3] for position in store.positions("plain").values()] == [True, False]
    kinds = {"gz": True, "bz2": "bzip2", "xz": "xz", "zst": "zstd", "lz4": "lz4", "wide": False}
    for step, compression in kinds.items():
        [(offset, _, _, finished, notes)] = store.positions(step).values()
        assert offset and not finished and notes["kind"][0] == compression and (notes["anchor"][0] or step == "wide")
    [(*_, finished, notes)] = store.positions("bars").values()
    assert not finished and notes["header"] == (["n", "amount", "weight"], "|", False, 1, 1, {2}, (1,))
    assert store.positions("after the seam").keys() == {"kinds", "seam", "then/"}
    assert store.positions("before the seam").keys() == {"kinds", "first/backfill.jsonl"}


def test_the_sinks_for_files_and_sql_have_unconfirmed_output(stored, unpacked):
    store = stored("files")
    assert [len(store.transactions(sink)) for sink in ("out", "parts", "csv", "log", "slots")] == [2] * 5
    with closing(sqlite3.connect(unpacked("files") / "out.db")) as database:
        markers = {row[:2] for row in database.execute("select * from flowlet_markers")}
    assert markers == {(f"format 2/{sink}/{sink}", store.transactions(sink)[0]["marker"]) for sink in ("log", "slots")}
    assert store.texts() >= {"write", "delete"}


def test_followed_has_a_rotated_file_and_a_hole(stored):
    notes = {split: position[4] for split, position in stored("followed").positions("logs").items()}
    assert (notes["a.log"]["name"], notes["a.log#2"]["name"], notes["holed.log"]["hole"]) == ("a.log.1", "a.log", 700)


def test_frames_has_a_half_read_file_frames_in_flight_and_rows_that_wait(stored, unpacked):
    store, folder = stored("frames"), unpacked("frames")
    positions = store.positions("rows")
    assert positions.pop("//schema") and store.steps["rows"]["columns"] == ["at", "day", "n", "shop"]
    assert [(bool(rows), finished) for rows, finished, *_ in positions.values()] == [(True, True), (True, False)]
    assert any(all(type(column) is bytes for column in batch[:3]) for batch in store.queued("tens"))
    assert store.transactions("waiting") and store.transactions("rolling") and store.section("waiting", b"t")
    for sink, kinds in {"waiting": {"done", "pieces"}, "rolling": {"pieces", "rolls"}}.items():
        assert {path.name for path in folder.glob(f"{sink}/_flowlet/*/0/*")} == kinds
        assert list(folder.glob(f"{sink}/*/*.parquet"))
    assert (folder / "rolling/_flowlet/columns").exists()
