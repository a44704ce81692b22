"""Forms of format 2 that no fixture holds, or on which no result of theirs depends. None may change."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

from flowlet.checkpoint.manifest import StoredStep, StoredSubtask
from flowlet.connectors.files import LinesSource
from flowlet.connectors.memory import AsyncIterableSource
from flowlet.connectors.sql import values
from flowlet.core.share import Share
from flowlet.operators.windows import sessions
from flowlet.runtime.channel import Signal
from tests.files.parts import Tail, chunks_from, records_of


def test_the_manifests_optional_fields():
    assert "converted" in StoredStep.__optional_keys__ and "clock_ms" in StoredSubtask.__optional_keys__


def test_the_width_of_the_buckets_in_which_sessions_expire():
    assert (sessions._BUCKETS_PER_GAP, sessions._NARROWEST_BUCKET_MS) == (16, 250)


def test_the_signals_in_a_packet():
    assert [Signal(word) for word in ("idle", "active", "end")] == [Signal.IDLE, Signal.ACTIVE, Signal.END]


def test_the_workers_of_splits_that_were_not_dealt():
    """Among the two workers of the fixtures, half of all other rules would agree on each split."""
    splits = ["", "east", "part-1", "part-2", "day 7 of 2024.log", "1234567890123456789", "zoë", "//lot 359"]
    assert [Share(0, 127).owner("source", split) for split in splits] == [0, 8, 78, 79, 83, 98, 51, 90]


async def test_the_items_that_an_async_iterable_has_given_and_the_job_has_not_taken():
    async def items():
        yield 3

    assert records_of(await chunks_from(AsyncIterableSource(items), {"": (1, 2)})) == [1, 2, 3]


async def test_the_note_of_a_file_that_is_followed_through_a_link(tmp_path):
    (real := tmp_path / "real").write_text("line\n")
    (link := tmp_path / "link").symlink_to(real)
    await (tail := Tail(lambda: LinesSource(link, follow=True, poll_interval=0.001))).run()
    assert tail.context.positions["link"][4]["link"] == (str(link), str(real.resolve()))


def test_the_values_in_a_row_for_postgres():
    moment = datetime(2024, 1, 2, 3, 4, tzinfo=UTC)
    for convert, given, stored in [
        (values.numeric(10, 2), Decimal("1.50"), "1.50"),
        (values.uuid, UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (values.jsonb, {"a": [1]}, '{"a":[1]}'),
        (values.instant, moment, moment),
        (values.day, "2024-01-02", date(2024, 1, 2)),
        (values.time_of_day, "03:04", time(3, 4)),
        (values.duration, timedelta(days=1, seconds=2), "+1 days +2.000000 seconds"),
    ]:
        assert (type(found := convert(given)), found) == (type(stored), stored)
