"""A file that has several names is read once, and patterns say what they match."""

import os
import shutil
from contextlib import nullcontext
from zlib import crc32

import pytest

from flowlet import ConnectorError
from flowlet.connectors.files import LinesSource, followed, follower
from tests.files.parts import Context, append, read, records_of, tail_of, write


def point(link, target):
    """In one step, as `ln -sfn` does."""
    link.with_name(".new").symlink_to(target)
    link.with_name(".new").rename(link)


async def run(path, context, most_chunks=None):
    """One run without `follow`, which leaves its positions in the context."""
    await (source := LinesSource(path)).open(context)
    chunks = [chunk async for chunk in source.read(context)][:most_chunks]
    context.positions |= {chunk.split: chunk.position for chunk in chunks}
    return records_of(chunks)


def place(text, finished):
    return len(text), text.count(b"\n"), crc32(text), finished


async def test_every_kind_of_second_name_gives_no_line_twice(tmp_path):
    (tmp_path / "day").mkdir()
    for name in ("b.log", "c.log", "day/d.log"):
        write(tmp_path / name, f"{name}\n")
    links = {
        "a.log": "c.log",
        "z.log": "a.log",
        "alias": "day",
        "day/up": "..",
        "day/here": ".",
        "loop.log": "loop.log",
    }
    for link, target in {**links, "nowhere.log": "b.log/x"}.items():
        (tmp_path / link).symlink_to(target)
    os.link(tmp_path / "b.log", tmp_path / "hard.log")
    for pattern in ("", "**/*.log", "**/**/*.log", "{*,?,*/d}.log"):
        assert await run(tmp_path / pattern, context := Context()) == ["b.log", "c.log", "day/d.log"]
        await (tail := tail_of(tmp_path / pattern)).run()
        assert tail.records == ["b.log", "c.log", "day/d.log"]
        assert list(context.positions) == list(tail.context.positions) == tail.records


async def test_a_position_stays_with_its_file_as_names_come_and_go(tmp_path):
    append(tmp_path / "m.log", "1\n2\n3\n4\n")
    pattern, context = tmp_path / "*.log", Context(limit=1)
    assert await run(pattern, context, 1) == ["1"]
    os.link(tmp_path / "m.log", tmp_path / "a.log")
    point(tmp_path / "0.log", "m.log")
    assert await run(pattern, context, 1) == ["2"]
    (tmp_path / "a.log").unlink()
    append(tmp_path / "n.log", "5\n")
    point(tmp_path / "0.log", "n.log")
    assert await run(pattern, context) == ["3", "4", "5"]
    assert await run(pattern, context) == []
    assert sorted(context.positions) == ["m.log", "n.log"]


@pytest.mark.parametrize(("repointed", "follow"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("furthest", ["app-1.log", "current.log"])
async def test_a_stored_position_for_each_name_resumes_at_the_furthest(tmp_path, furthest, repointed, follow):
    append(tmp_path / "app-1.log", "1\n2\n3\n")
    append(tmp_path / "app-2.log", "4\n5\n6\n")
    point(tmp_path / "current.log", "app-2.log" if repointed else "app-1.log")
    stored = {"app-1.log": place(b"1\n", False), "current.log": place(b"1\n", False), furthest: place(b"1\n2\n", False)}
    tail = tail_of(tmp_path / "*.log")
    tail.context = Context(stored)
    for _ in range(2):
        if follow:
            await tail.run()
        else:
            tail.records += await run(tmp_path / "*.log", tail.context)
    assert (tail.records, tail.problems) == (["3", "4", "5", "6"], [])


async def test_without_follow_a_link_to_another_file_is_a_replaced_file(tmp_path):
    append(tmp_path / "one", "1\n2\n")
    append(tmp_path / "two", "3\n4\n")
    point(tmp_path / "current", "one")
    await run(tmp_path / "current", context := Context(limit=1), 1)
    point(tmp_path / "current", "two")
    with pytest.raises(ConnectorError, match="shortened or replaced"):
        await run(tmp_path / "current", context)


@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
@pytest.mark.parametrize(
    ("path", "link", "target", "file"),
    [
        ("logs/*.log", "logs/a.log", "app-{}.log", "logs/app-{}.log"),
        ("logs/a.log", "logs/a.log", "app-{}.log", "logs/app-{}.log"),
        ("logs/*.log", "logs/a.log", "../{}/app.log", "{}/app.log"),
        ("logs/now/*.log", "logs/now", "../{}", "{}/app.log"),
        ("logs", "logs/a", "{}", "logs/{}/app.log"),
    ],
)
async def test_a_followed_link_may_be_pointed_elsewhere_and_back(tmp_path, path, link, target, file, down):
    def switch(number):
        (tmp_path / file.format(number)).parent.mkdir(exist_ok=True)
        (tmp_path / file.format(number)).touch()
        point(tmp_path / link, target.format(number))

    (tmp_path / "logs").mkdir()
    switch(0)
    await (tail := tail_of(tmp_path / path)).run()
    async with nullcontext() if down else tail.running():
        for step, (old, new) in enumerate([(0, 1), (1, 2), (2, 1)]):
            write(tmp_path / file.format(old), f"{step} before\n")
            switch(new)
            write(tmp_path / file.format(old), f"{step} late\n")
            write(tmp_path / file.format(new), f"{step} new\n")
            await (tail.run() if down else tail.settle())
        switch(3)
        (tmp_path / file.format(1)).unlink()
        write(tmp_path / file.format(3), "3 new\n")
    await tail.run()
    expected = [f"{step} {when}" for step in range(3) for when in ("before", "late", "new")]
    assert (sorted(tail.records), tail.problems) == ([*expected, "3 new"], [])


@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
@pytest.mark.parametrize("rotate", [os.rename, shutil.copy2])
async def test_the_target_of_a_link_is_rotated_in_its_own_folder(tmp_path, rotate, down):
    for folder in ("links", "pods"):
        (tmp_path / folder).mkdir()
    write(log := tmp_path / "pods" / "0.log", "0\n")
    point(tmp_path / "links" / "web.log", log)
    await (tail := tail_of(tmp_path / "links")).run()
    async with nullcontext() if down else tail.running():
        for n in (1, 3):
            write(log, f"{n}\n")
            rotate(log, log.with_name(f"0.log.2024013{n}"))
            log.write_text(f"{n + 1}\n")
            await tail.settle()
    await tail.run()
    assert (sorted(tail.records), tail.problems) == (list("01234"), [])


async def test_a_stored_position_that_lacks_its_link_finds_the_rotated_target(tmp_path):
    for folder in ("links", "pods"):
        (tmp_path / folder).mkdir()
    write(log := tmp_path / "pods" / "0.log", "0\n")
    point(tmp_path / "links" / "web.log", log)
    await (tail := tail_of(tmp_path / "links")).run()
    del tail.context.positions["web.log"][4]["link"]
    write(log, "1\n")
    log.rename(log.with_name("0.log.1"))
    write(log, "2\n")
    await tail.run()
    assert (tail.records, tail.problems) == (list("012"), [])


async def test_a_linked_folder_that_is_moved_to_another_disk_resumes(tmp_path):
    (tmp_path / "old").mkdir()
    append(tmp_path / "old" / "app.log", "1\n2\n")
    point(tmp_path / "logs", "old")
    await (tail := tail_of(tmp_path / "logs")).run()
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    point(tmp_path / "logs", "new")
    append(tmp_path / "new" / "app.log", "3\n")
    await tail.run()
    assert tail.records == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{b,a}.log", ["a.log", "b.log"]),
        ("{a.log,x/{1..2}.*}", ["a.log", "x/1.log", "x/2.txt"]),
        ("{x,y}/1.log", ["x/1.log", "y/1.log"]),
        ("**/*.{txt,csv}", ["x/2.txt"]),
        ("{c,d}.log", ["{c,d}.log"]),
        ("{x,z}/*.log", ["{x,z}/1.log"]),
        ("{c,d}.*", ["c.log", "{c,d}.log"]),
    ],
)
async def test_braces_list_alternatives_unless_they_are_part_of_a_name(tmp_path, pattern, expected):
    for name in ("a.log", "b.log", "c.log", "{c,d}.log", "x/1.log", "x/2.txt", "y/1.log", "{x,z}/1.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        append(tmp_path / name, f"{name}\n")
    await (tail := tail_of(tmp_path / pattern)).run()
    assert await read(LinesSource(tmp_path / pattern)) == tail.records == expected


async def test_too_many_alternatives_are_refused(tmp_path):
    with pytest.raises(ConnectorError, match="over 10000 names"):
        await read(LinesSource(tmp_path / "{1..99999999999}.log"))


async def test_an_alternative_that_matches_nothing_is_logged(tmp_path, caplog):
    append(tmp_path / "a.log", "1\n")
    assert await read(LinesSource(tmp_path / "{a,b}.log")) == ["1"]
    assert caplog.messages == [f"no file matches {tmp_path}/b.log"]


@pytest.mark.parametrize(("path", "name"), [("{day}.log", "{day}.log"), ("a[1].log", "a[1].log"), ("logs", "logs/a")])
async def test_following_what_is_not_there_says_so_and_reads_it_when_it_comes(tmp_path, caplog, path, name):
    async with (tail := tail_of(tmp_path / path)).running():
        assert caplog.messages == [f"no file matches {tmp_path / path} yet. Waiting for one"]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        append(tmp_path / name, "1\n")
    await tail.run()
    assert tail.records == ["1"]


@pytest.mark.parametrize("moment", ["before the listing", "before the link is read"])
async def test_a_link_that_is_pointed_elsewhere_amid_a_look_costs_no_line(tmp_path, monkeypatch, moment):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        write(tmp_path / name / "app.log", f"{name}\n")
    point(tmp_path / "now", "old")
    await (tail := tail_of(tmp_path / "now" / "*.log")).run()
    owner, name = (follower, "Survey") if moment == "before the listing" else (followed.Followed, "_settle")
    original = getattr(owner, name)

    def switching(*arguments):
        point(tmp_path / "now", "new")
        return original(*arguments)

    monkeypatch.setattr(owner, name, switching)
    await tail.run()
    write(tmp_path / "old" / "app.log", "late\n")
    await tail.run()
    assert (sorted(tail.records), tail.problems) == (["late", "new", "old"], [])
