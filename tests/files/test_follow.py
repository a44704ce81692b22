import gzip
import os
import random
import shutil
from contextlib import nullcontext

import pytest

from flowlet import Checkpoints, ConnectorError, EventTime, Flow, Job, agg, windows
from flowlet.connectors.files import CsvSource, JsonLinesSource, LinesSource, followed, follower, line_file
from flowlet.connectors.files.pattern import Pattern
from flowlet.connectors.memory import ListSink
from tests.files.parts import append, chunks_from, tail_of, write
from tests.helpers import until


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs" / "app.log"


def compress(path, to):
    to.write_bytes(gzip.compress(path.read_bytes()))
    shutil.copystat(path, to)
    path.unlink()


def rotate(log, how):
    """As logrotate does it."""
    older = sorted(log.parent.glob("app.log.*"), key=lambda path: -int(path.name.split(".")[2]))
    for path in older:
        _, _, number, *rest = path.name.split(".")
        path.rename(log.with_name(".".join([log.name, str(int(number) + 1), *rest])))
    first = log.with_name("app.log.1")
    if "copy" in how:
        shutil.copy2(log, first)
        os.truncate(log, 0)
    else:
        log.rename(first)
        log.touch()
    if "gzip" in how:
        compress(first, log.with_name("app.log.1.gz"))


@pytest.mark.parametrize(
    ("kind", "encoding", "text", "expected"),
    [
        (LinesSource, "utf-8", "\ufeffé\r\n\r\nb\rc\nhalf", ["é", "", "b", "c"]),
        (JsonLinesSource, "utf-16", "12\n[3]\n45", [12, [3]]),
        (CsvSource, "utf-8", 'T\na;b\n1;"x\r\n""y"\r\n2;"z\n', [{"a": "1", "b": 'x\r\n"y'}]),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_file_written_byte_by_byte_gives_each_whole_record_once(log, kind, encoding, text, expected, restarts):
    tail = tail_of(log, kind, encoding=encoding)
    async with nullcontext() if restarts else tail.running():
        for byte in text.encode(encoding):
            append(log, bytes([byte]))
            await (tail.run() if restarts else tail.settle())
    assert (tail.records, tail.problems) == (expected, [])


async def test_a_folder_gets_a_file_that_is_older_than_those_already_read(log):
    append(log.with_name("b"), "same\n")
    async with (tail := tail_of(log.parent)).running():
        append(log.with_name(".a"), "same\nolder\n")
        os.utime(log.with_name(".a"), (1, 1))
        log.with_name(".a").rename(log.with_name("a"))
    append(log.with_name("0"), "same\n")
    await tail.run()
    assert tail.records == ["same", "same", "older", "same"]


@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
@pytest.mark.parametrize("pattern", ["app.log", "*"])
@pytest.mark.parametrize("how", ["rename", "copy", "rename and gzip", "copy and gzip"])
async def test_rotations_lose_and_double_nothing_and_keep_the_order(log, how, pattern, down):
    write(log, "n,x\n0,x\n")
    await (tail := tail_of(log.with_name(pattern), CsvSource, types={"n": int})).run()
    async with nullcontext() if down else tail.running():
        for n in (1, 3, 5):
            write(log, f"{n},x\n")
            rotate(log, how)
            write(log, f"n,x\n{n + 1},x\n")
            await tail.settle()
    await tail.run()
    assert ([record["n"] for record in tail.records], tail.problems) == (list(range(7)), [])


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 60))])
async def test_any_mix_of_writes_rotations_and_restarts_gives_each_line_once(log, seed):
    chance, written = random.Random(seed), []
    log.touch()
    await (tail := tail_of(log.with_name(chance.choice(["app.log", "app.log*"])))).run()
    for _ in range(6):
        async with tail.running() if chance.random() < 0.6 else nullcontext():
            for _ in range(6):
                if chance.random() < 0.4:
                    rotate(log, chance.choice(["rename", "copy", "rename and gzip", "copy and gzip"]))
                else:
                    written.append(f"{len(written):03}" + "x" * chance.randrange(400))
                    write(log, written[-1] + "\n")
                if chance.random() < 0.3:
                    await tail.settle()
    await tail.run()
    assert (sorted(tail.records), tail.problems) == (written, [])


@pytest.mark.parametrize("new_name", ["app.log.1", "app-monday.log", "done"])
async def test_a_writer_may_finish_its_line_in_the_renamed_file(log, new_name):
    append(log, "one\ntw")
    append(log.with_name("app.log.7"), "from before the first start\n")
    async with (tail := tail_of(log)).running():
        log.rename(log.with_name(new_name))
        append(log, "three\n")
        await tail.settle()
        append(log.with_name(new_name), "o\n")
    assert tail.records == ["one", "three", "two"]


async def test_a_copy_is_not_read_while_its_original_waits_to_be_truncated(log):
    append(log, "1\n2\n")
    async with (tail := tail_of(log.parent)).running():
        write(log.with_name("app.log.1"), "1\n2\n")
        await tail.settle()
        append(log, "3\n")  # It is in no copy, but is read in time.
        await tail.settle()
        log.write_text("4\n")
    log.with_name("app.log.1").unlink()
    await tail.run()
    assert (tail.records, tail.problems) == (["1", "2", "3", "4"], [])


@pytest.mark.parametrize("copy", ["app.log.1", "app.log.gz"])
async def test_a_start_in_the_middle_of_a_rotation_reads_the_file_and_not_its_copy(log, copy):
    append(log, "1\n")
    write(log.with_name(copy), gzip.compress(b"1\n") if copy.endswith("gz") else "1\n")
    async with (tail := tail_of(log.parent)).running():
        log.unlink()
    assert (tail.records, tail.problems) == (["1"], [])


@pytest.mark.parametrize("how", ["copy", "rename and gzip"])
async def test_a_rotation_in_the_middle_of_a_look_doubles_nothing(log, monkeypatch, how):
    def matches_and_rotation(pattern):
        found = matches(pattern)
        monkeypatch.undo()
        write(log, "2\n")
        rotate(log, how)
        write(log, "3\n")
        return found

    matches = Pattern.matches
    append(log, "1\n")
    async with (tail := tail_of(log)).running():
        monkeypatch.setattr(Pattern, "matches", matches_and_rotation)
    assert (tail.records, tail.problems) == (["1", "2", "3"], [])


async def test_a_truncation_between_a_look_and_a_read_is_seen_below_an_equal_header(log, monkeypatch):
    def rotation_and_read(file):
        monkeypatch.undo()
        rotate(log, "copy")
        write(log, "n,x\n2,x\n")
        return file.read_block()

    append(log, "n,x\n")
    await (tail := tail_of(log, CsvSource)).run()
    write(log, "1,x\n")
    monkeypatch.setattr(line_file.LineFile, "read_block", rotation_and_read)
    await tail.run()
    assert [record["n"] for record in tail.records] == ["1", "2"]


async def test_a_new_file_with_the_wide_header_of_a_removed_one_is_read(log):
    header = ",".join(f"column {n}" for n in range(100)) + "\n"
    append(log, header + ("old" + "," * 99 + "\n") * 3)
    await (tail := tail_of(log.parent, CsvSource)).run()
    write(log.with_name("app-2.log"), header + "new" + "," * 99 + "\n")
    log.unlink()
    await tail.run()
    assert [record["column 0"] for record in tail.records] == ["old", "old", "old", "new"]


async def test_an_unread_line_may_be_repaired(log):
    append(log, "1\n[2")
    await (tail := tail_of(log, JsonLinesSource)).run()
    log.write_text("1\n2\n")
    await tail.run()
    assert (tail.records, tail.problems) == ([1, 2], [])


async def test_a_copy_whose_original_stays_is_a_file_of_its_own(log, monkeypatch):
    append(log, "1\n")
    async with (tail := tail_of(log.parent)).running():
        append(log.with_name("app-2.log"), "1\n")
        await tail.settle()
        assert tail.records == ["1"]
        monkeypatch.setattr(follower, "_COPY_WAIT_SECONDS", -1)
    assert tail.records == ["1", "1"]


@pytest.mark.parametrize("content", ["", "1\n", "7\n8\n9\n"])
async def test_a_file_that_is_shortened_or_replaced_with_no_copy_is_an_error(log, content):
    append(log, "1\n2\n")
    with pytest.raises(ConnectorError, match=r"app\.log has been shortened, replaced"):
        async with (tail := tail_of(log)).running():
            log.write_text(content)
    with pytest.raises(ConnectorError, match=r"beside it as app\.log\.1"):
        await tail.run()
    append(log.with_name("app.log.1"), "1\n2\n3\n")
    await tail.run()
    assert tail.records == ["1", "2", "3", *content.split()]


async def test_a_copied_folder_resumes(log, tmp_path):
    append(log, "1\n")
    await (tail := tail_of(log.parent)).run()
    shutil.copytree(log.parent, tmp_path / "copy")
    append(tmp_path / "copy" / log.name, "2\n")
    (moved := tail_of(tmp_path / "copy")).context = tail.context
    await moved.run()
    assert moved.records == ["2"]


async def test_ten_times_the_files_with_one_stem_take_ten_times_the_comparisons(tmp_path, monkeypatch):
    async def heads_looked_at(count):
        def add(folder, numbers):
            for n in numbers:
                write(folder / f"app.log.{n}", f"{n}\n")

        (first := tmp_path / f"first-{count}").mkdir()
        add(first, range(count))
        await (tail := tail_of(first)).run()
        second = shutil.copytree(first, tmp_path / f"second-{count}")  # Each file must then be found by its content.
        add(second, range(count, 2 * count))
        (moved := tail_of(second)).context = tail.context
        looks.clear()
        await moved.run()
        assert sorted(map(int, moved.records)) == list(range(count, 2 * count))
        return len(looks)

    looks, head = [], followed.Followed.head.fget
    monkeypatch.setattr(followed.Followed, "head", property(lambda each: looks.append(1) or head(each)))
    assert await heads_looked_at(60) <= 15 * await heads_looked_at(6)


async def test_a_removed_file_is_forgotten_and_what_was_unread_follows_on_error(log):
    for name, text in {"whole": "1\n", "half": "2\n3", "empty": ""}.items():
        append(log.with_name(name), text)
    async with (tail := tail_of(log.parent)).running():
        for path in list(log.parent.iterdir()):
            path.unlink()
        append(log.with_name("next"), "4\n")
    [problem] = tail.problems
    assert "half was removed, but only 1 lines" in problem
    assert (tail.records, list(tail.context.positions)) == (["2", "1", "4"], ["next"])


async def test_a_gzip_file_is_read_as_it_arrives_and_as_it_gets_members(log):
    path, data = log.with_suffix(".gz"), gzip.compress(b"1\n2")
    async with (tail := tail_of(path)).running():
        for piece in (data[:5], data[5:-9], data[-9:]):
            append(path, piece)
            await tail.settle()
    append(path, gzip.compress(b"3\n"))
    await tail.run()
    assert tail.records == ["1", "2", "3"]


async def test_a_missing_folder_fails_the_start_and_a_rotated_file_needs_follow(log):
    with pytest.raises(ConnectorError, match="does not exist"):
        await tail_of(log / "in" / "*").run()
    append(log, "1\n")
    async with (tail := tail_of(log)).running():
        rotate(log, "rename")
    with pytest.raises(ConnectorError, match="keep follow=True"):
        await chunks_from(LinesSource(log), tail.context.positions)


async def test_a_rotated_file_does_not_hold_back_the_watermark(log, tmp_path):
    flow, counts = Flow("follow"), ListSink()
    timed = flow.source(JsonLinesSource(log, follow=True, poll_interval=0.001), time=EventTime(int, unit="s"))
    timed.window(windows.Tumbling(10)).aggregate(agg.Count()).map("value").sink(counts)
    append(log, "1\n")
    async with Job(flow, checkpoints=Checkpoints(tmp_path / "state")):
        append(log, "2\n")
        rotate(log, "rename")
        append(log, "3\n25\n")
        await until(lambda: counts.items)
    assert counts.items == [3]
