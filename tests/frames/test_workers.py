"""Frames in several workers, and in `flowlet plan`."""

from click.testing import CliRunner

from flowlet import Checkpoints
from flowlet.cli import main
from flowlet.cluster import Cluster
from tests.frames import divided
from tests.helpers import read_json_lines


async def test_two_workers_give_what_one_does_with_one_thread_of_polars_each(tmp_path, monkeypatch):
    (alone := tmp_path / "alone").mkdir()
    await divided.make(alone).run()
    monkeypatch.setenv(divided.VARIABLE, str(tmp_path))
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    async with Cluster(
        "tests.frames.divided:flow", 2, checkpoints=Checkpoints(tmp_path / "state", interval=0.1)
    ) as job:
        await job.wait()
    windows = sorted(read_json_lines(tmp_path / "windows.jsonl"))
    assert len(windows) == 11 * (9 + 4) and windows == sorted(read_json_lines(alone / "windows.jsonl"))
    rows = sorted(read_json_lines(tmp_path / "rows.jsonl"), key=lambda row: row["n"])
    assert rows == [{"n": n, "threads": 1} for n in range(4000)]


def test_the_plan_shows_where_rows_are_made_and_why(tmp_path):
    (tmp_path / "planned.py").write_text("""if True:
        import polars as pl
        from flowlet import EventTime, Flow, agg, windows
        from tests.frames.parts import Pieces

        flow = Flow("test")
        bids = flow.source(Pieces({}), time=EventTime("ts"), name="in").filter(pl.col("price") > 1).key_by("auction")
        bids.window(windows.Tumbling(1)).aggregate(agg.Sum("price"), name="sums").for_each(print)
        bids.window(windows.Tumbling(1)).aggregate(agg.CountDistinct("bidder"), name="bidders")
        bids.select("price").filter(lambda bid: bid["price"] % 2, name="odd").for_each(print)
    """)
    assert CliRunner().invoke(main, ["plan", str(tmp_path / "planned.py")]).output.splitlines()[1:] == [
        "task 1",
        "  in (source)",
        "    reads only ['auction', 'bidder', 'price', 'ts']; on frames",
        "  filter-1 (filter) <- in",
        "    on frames",
        "  key_by-1 (key_by) <- filter-1",
        "    on frames",
        "task 2",
        "  sums (window) <- key_by-1 [by key]",
        "    on frames",
        "task 3",
        "  for_each-1 (for_each) <- sums",
        "task 4",
        "  bidders (window) <- key_by-1 [by key]",
        "    makes rows, since its aggregator is not Count, or Sum, Min, Max or Mean of a field",
        "task 5",
        "  select-1 (select) <- key_by-1 [by key]",
        "    on frames",
        "task 6",
        "  odd (filter) <- select-1",
        "    makes rows, since it has a function",
        "task 7",
        "  for_each-2 (for_each) <- odd",
    ]
