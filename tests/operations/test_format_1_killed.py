import gzip
import pickle
import pickletools
import shutil

import pytest

from flowlet import Checkpoints
from flowlet.checkpoint.inspection import entries
from flowlet.checkpoint.manifest import batches_in, read_manifest, unfinished_in
from flowlet.store import addresses
from flowlet.store.image import open_image
from tests.operations.format_1_killed import AGES, FOLDER, Program

EXPECTED = (FOLDER / "expected.txt").read_text().splitlines()
# Each step with state that was on disk, and a table of it. The async step's lists stand for any `process` state.
SPILLED = {
    "lookup": "rows",
    "join": "rows",
    "tens": "rows",
    "visits": "rows",
    "event ttl": "state",
    "processing ttl": "state",
    "async": "list numbers",
}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "state.mdb").write_bytes(gzip.decompress((FOLDER / "state.mdb.gz").read_bytes()))
    shutil.copy(FOLDER / "published.txt", tmp_path)
    return tmp_path


@pytest.fixture
def image(directory):
    with open_image(directory) as image:
        yield image


def keys_of(image, name, table):
    """Those on disk, those that the journal holds, and those that it deletes."""
    step = read_manifest(image)["steps"][name]
    number = [each for each, _ in step["tables"]].index(table)

    def stored(section):
        span = addresses.span_of(addresses.table(step["id"], section, number))
        return [pickle.loads(data) for _, data in image.scan(span)]

    present = {}
    for keys, values in stored(addresses.JOURNAL):
        present |= dict.fromkeys(keys, values is not None)
    held = {key for key in present if present[key]}
    return {key for key, _ in stored(addresses.COLD)}, held, present.keys() - held


async def test_a_run_that_never_stops_gives_the_expected_output(tmp_path):
    program = Program(tmp_path / "published.txt")
    await program.finish()
    assert program.result() == EXPECTED


@pytest.mark.parametrize("parallelism", [2, 1, 3], ids=["as stored", "narrower", "wider"])
async def test_it_resumes_and_gives_the_output_of_a_run_that_never_stopped(directory, parallelism, caplog):
    caplog.set_level("INFO", "flowlet")
    program = Program(directory / "published.txt", parallelism=parallelism)
    await program.finish(checkpoints=Checkpoints(directory))
    assert program.result() == EXPECTED
    assert "resumed from" in caplog.text and "from the rows of" not in caplog.text  # A fill would hide a loss.
    with open_image(directory) as image:
        assert len(read_manifest(image)["steps"]["join"]["subtasks"]) == parallelism


@pytest.mark.parametrize("step", [*SPILLED, "broadcast", "tens windows", "visits windows"])
async def test_the_output_depends_on_the_state_of_each_step(directory, step):
    program = Program(directory / "published.txt")
    await program.finish(checkpoints=Checkpoints(directory), drop_state=[step])
    differing = set(program.result()) ^ set(EXPECTED)
    rebuilt = step in ("lookup", "join")  # From the stored tables that they follow.
    assert {line.split(" | ")[0] for line in differing} == (set() if rebuilt else {step.removesuffix(" windows")})


def test_it_has_records_in_flight_and_parallel_steps(image):
    manifest = read_manifest(image)
    assert manifest["format"] == 1 and not manifest["finished"]
    receivers = {channel["id"][3] for channel in manifest["channels"] if batches_in(channel)}
    assert receivers == {"visits windows", "visits windows merges", "visits", "drain"}
    assert unfinished_in(manifest["steps"]["drain"])
    assert {len(manifest["steps"][name]["subtasks"]) for name in SPILLED} == {1, 2}


def test_its_outbox_has_three_transactions_of_which_the_target_has_the_first(image):
    outbox = read_manifest(image)["steps"]["ledger"]["outbox"]
    assert outbox["confirmed_marker"]
    assert [bool(shipment["batches"]) for shipment in outbox["shipments"]] == [True] * 3
    assert (FOLDER / "published.txt").read_text().splitlines()[0] == outbox["shipments"][0]["marker"]


@pytest.mark.parametrize(("step", "table"), SPILLED.items())
def test_it_has_state_on_disk_and_in_journals(image, step, table):
    on_disk, held, deleted = keys_of(image, step, table)
    assert on_disk and held
    assert on_disk & deleted or step == "processing ttl"
    assert on_disk - held - deleted or step == "async"


def test_it_has_deadlines_expiries_timers_and_broadcast_state(image):
    steps = read_manifest(image)["steps"]
    found = {(name, entry.table): entry for name, step in steps.items() for entry in entries(image, name, step)}
    assert found.keys() >= {
        *[(name, table) for name in ("tens", "visits") for table in ("agenda", "expiries")],
        *[(f"{time} ttl", table) for time in ("event", "processing") for table in ("deadlines", f"{time} expiries")],
        *[("broadcast", "broadcast"), ("async", "broadcast"), ("async", "event timers")],
    }
    assert found["processing ttl", "processing expiries"].key[0] > AGES.total_seconds() * 1000


def test_it_has_pending_async_calls_of_each_kind(image):
    blobs = [
        image.require(addresses.blob(each["blob"])) for each in unfinished_in(read_manifest(image)["steps"]["async"])
    ]
    kinds = {call[0] for blob in blobs for call in pickle.loads(blob)[0]}
    record, broadcast, event_timer, processing_timer = 0, 2, 3, 4
    assert kinds == {record, broadcast, event_timer, processing_timer}


def texts_in(data):
    for _, argument, _ in pickletools.genops(data):
        if isinstance(argument, str):
            yield argument
        elif isinstance(argument, bytes) and argument.startswith(pickle.PROTO):
            yield from texts_in(argument)  # A pending call holds its record as a pickle of its own.


def test_its_pickles_name_no_module_that_is_free_to_move(image):
    texts = {text for address, data in image.scan() if address != addresses.MANIFEST for text in texts_in(data)}
    assert {text for text in texts if text.startswith("flowlet.")} == {"flowlet.state.classes"}
    # These go by their public names, under `flowlet` itself.
    assert texts >= {"flowlet", "Change", "WindowResult"}
