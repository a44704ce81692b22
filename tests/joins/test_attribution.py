from examples.attribution import flow
from flowlet.testing import Harness
from tests.helpers import read_json_lines, write_json_lines


def click(visit, at, campaign="spring"):
    return {"visit": visit, "campaign": campaign, "at": f"2025-03-01T{at}Z"}


def order(visit, at):
    return {"visit": visit, "order": 1, "amount": 40, "at": f"2025-03-01T{at}Z"}


def credited(campaign):
    return [{"order": 1, "amount": 40, "campaign": campaign}]


async def test_an_order_is_credited_to_the_click_before_it():
    async with Harness(flow) as h:
        await h.send("clicks", click("v1", "10:00"), click("v2", "10:01", "other"))
        await h.send("orders", order("v1", "10:30"))
        assert h.take("credited") == credited("spring")


async def test_a_click_that_arrives_after_its_order_and_a_crash_is_credited_once():
    async with Harness(flow) as h:
        await h.send("orders", order("v1", "10:12"))
        await h.restart()
        assert h.take("credited") == []
        await h.send("clicks", click("v1", "10:10"))
        await h.crash()
        await h.end()
        assert h.take("credited") == credited("spring")


async def test_an_order_is_organic_once_no_click_can_come():
    async with Harness(flow) as h:
        await h.send("orders", order("v1", "10:12"), order("v9", "11:00"))
        await h.send("clicks", click("v1", "09:41"), click("v2", "10:17"))
        assert h.take("credited") == []
        await h.send("clicks", click("v3", "10:18"))
        assert h.take("credited") == credited("organic")
        await h.send("clicks", click("v1", "10:11"))
        assert (h.take("credited"), h.take("late")) == ([], [click("v1", "10:11")])


async def test_an_order_without_a_visit_is_organic_at_once():
    async with Harness(flow) as h:
        await h.send("orders", order(None, "10:12"))
        assert h.take("credited") == credited("organic")


async def test_it_runs_on_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json_lines(tmp_path / "clicks.jsonl", [click("v1", "10:00")])
    write_json_lines(tmp_path / "orders.jsonl", [order("v1", "10:12"), order("v2", "10:13")])
    await flow.run()
    assert read_json_lines(tmp_path / "credited.jsonl") == credited("spring") + credited("organic")
