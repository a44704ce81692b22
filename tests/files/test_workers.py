"""Several workers divide the files, and each line is read once whatever each of them happens to see."""

import gzip
import os
import random
from collections import Counter
from contextlib import nullcontext

import pytest

from flowlet import ConnectorError
from flowlet.connectors.files import CsvSource, JsonLinesSource, LinesSource, follower
from flowlet.connectors.files.line_file import HEAD_BYTES
from tests.files.parts import Context, append, write
from tests.files.team import Team
from tests.files.test_follow import rotate
from tests.files.test_links import place, point

ROTATIONS = ["rename", "copy", "rename and gzip", "copy and gzip"]


@pytest.fixture(autouse=True)
async def no_worker_is_left():
    yield
    await Team.stop_all()


def following(path, kind=LinesSource, **options):
    return Team(lambda: kind(path, follow=True, poll_interval=1e-9, **options))


def fill(folder, files=6, lines=4):
    for file in range(files):
        write(folder / f"part-{file}", "".join(f"{file * lines + line}\n" for line in range(lines)))
    return [str(number) for number in range(files * lines)]


@pytest.mark.parametrize("follow", [False, True])
async def test_the_files_of_the_first_start_are_dealt_evenly(tmp_path, follow):
    fill(tmp_path)
    team = Team(lambda: JsonLinesSource(tmp_path, follow, poll_interval=1e-9))
    await team.begin(3)
    assert sorted(await team.finish()) == list(range(24))
    assert [len(worker.records) for worker in team.workers] == [8, 8, 8]


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_half_read_files_resume_after_each_change_in_the_number_of_workers(tmp_path, follow, seed):
    chance, written = random.Random(seed), fill(tmp_path, lines=10)
    team = Team(lambda: LinesSource(tmp_path, follow, poll_interval=1e-9), limit=2)
    for count in (1, 3, 8, 2, 1, 2):
        await team.rescale(count)
        for worker in team.workers:
            await worker.advance(chance.randrange(4))
    assert sorted(await team.finish()) == sorted(written)


async def test_without_follow_files_that_are_read_may_go_also_under_a_worker_that_has_none(tmp_path):
    fill(tmp_path, files=1)
    await (team := Team(lambda: LinesSource(tmp_path), limit=1)).rescale(1)
    await team.workers[0].advance(1)
    for counts in ([3], []):
        for count in counts:
            await team.rescale(count)
        await team.finish()
        (tmp_path / "part-0").unlink(missing_ok=True)
    assert team.records == list("0123")
    await (fresh := Team(lambda: LinesSource(tmp_path))).rescale(2)
    with pytest.raises(ConnectorError, match="no file is in"):
        await fresh.workers[1].advance()


async def test_without_follow_a_symbolic_link_is_harmless_and_a_hard_link_is_refused(tmp_path):
    written = fill(tmp_path, files=2)
    await (team := Team(lambda: LinesSource(tmp_path))).begin(2)
    for number in range(2):
        point(tmp_path / f"latest-{number}", "part-0")
    assert sorted(await team.finish()) == written
    for number in range(2):
        os.link(tmp_path / "part-0", tmp_path / f"hard-{number}")
    for worker in team.workers:
        await worker.stop()
        with pytest.raises(ConnectorError, match="are one file, which two workers might read"):
            await worker.advance()


async def test_without_follow_a_position_does_not_pass_to_another_worker(tmp_path):
    append(tmp_path / "a-0", "1\n2\n")
    os.link(tmp_path / "a-0", tmp_path / "a-1")
    await (team := Team(lambda: LinesSource(tmp_path), limit=1)).rescale(1)
    await team.workers[0].advance(1)
    await team.rescale(2)
    (tmp_path / "a-0").rename(tmp_path / ".hidden")
    for name in ("a-1", "a-2"):
        if team.workers[0].owns(name) != team.workers[0].owns("a-0"):
            (tmp_path / "a-1").rename(tmp_path / name)
    for worker in team.workers:
        with pytest.raises(ConnectorError, match="once with one worker"):
            await worker.advance()
    await team.rescale(1)
    assert await team.finish() == ["1", "2"]


class Logs:
    """Three logs, which are written to and rotated by chance."""

    def __init__(self, folder, chance):
        self.chance, self.written = chance, []
        self.top = chance.choice(["", "", "banner\n", "n,x\n", "n," + "x" * 600 + "\n"])
        self.is_csv = self.top.startswith("n,")
        self.paths = [folder / name / "app.log" for name in "abc"]
        for path in self.paths:
            path.parent.mkdir()
            self.begin(path)

    def begin(self, path):
        write(path, self.top)
        self.written += [] if self.is_csv else self.top.split()

    def write(self):
        path, number = self.chance.choice(self.paths), f"{len(self.written):03}"
        write(path, number + "," * self.is_csv + " " * self.chance.randrange(300) + "\n")
        self.written.append(number)

    def rotate(self):
        """Even one worker cannot tell files apart that have held only the same top, and then the same inode."""
        if (path := self.chance.choice(self.paths)).read_text() != self.top:
            how = self.chance.choice(ROTATIONS)
            if self.top and how == "rename and gzip":
                os.link(path, path.parent.with_name(f".inode-{path.stat().st_ino}"))
            rotate(path, how)
            self.begin(path)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(12, 600))])
async def test_any_mix_of_rotations_crashes_and_rescales_gives_each_line_once(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(follower, "_COPY_WAIT_SECONDS", -1)  # No worker looks in the middle of a rotation.
    logs = Logs(tmp_path, chance := random.Random(seed))
    team = following(tmp_path / chance.choice(["*/app.log", ""]), CsvSource if logs.is_csv else LinesSource)
    team.limit = chance.choice([1, 100])
    for _ in range(chance.randrange(4) if len(logs.top) < HEAD_BYTES else 0):
        logs.write()
    await team.begin(chance.randint(2, 4))
    for _ in range(70):
        roll, worker = chance.random(), chance.choice(team.workers)
        if roll < 0.35:
            logs.write()
        elif roll < 0.5:
            logs.rotate()
        elif roll < 0.8:
            await worker.advance(chance.randrange(6), checkpoint=chance.random() < 0.7)
        elif roll < 0.92:
            await worker.stop()
        else:
            await team.rescale(chance.randint(1, 4))
    records = [record["n"] if logs.is_csv else record.strip() for record in await team.finish()]
    assert team.problems == []
    assert Counter(records) == Counter(logs.written)


@pytest.mark.parametrize("new_name", ["app-1.log", "done", "old/other"])
async def test_a_rename_that_a_worker_never_saw_does_not_give_it_the_file(tmp_path, new_name):
    (tmp_path / "old").mkdir()
    await (team := following(tmp_path)).begin(2)
    for number in range(6):
        write(tmp_path / "app.log", f"{number}\n")
        await team.workers[number % 2].advance()
        (tmp_path / "app.log").rename(path := tmp_path / f"{new_name}-{number}")
        os.link(path, tmp_path / f"link-{number}")
        append(path, f"{number} more\n")
    assert sorted(await team.finish()) == sorted(f"{number}{more}" for number in range(6) for more in ("", " more"))
    assert all(worker.records for worker in team.workers)


async def test_every_worker_holds_back_the_watermark_until_a_file_has_its_first_line(tmp_path):
    append(path := tmp_path / "app.log", "ha")
    await (team := following(path)).begin(3)
    await team.finish()
    assert [len(worker.splits) for worker in team.workers] == [1, 1, 1]
    append(path, "lf\n")
    for worker in team.workers:
        await worker.advance()
    assert sorted((len(worker.splits), worker.records) for worker in team.workers) == [(0, []), (0, []), (1, ["half"])]


async def test_a_file_that_got_its_first_line_between_a_look_and_a_read_can_be_divided(tmp_path):
    (path := tmp_path / "app.log").touch()
    await (team := following(path)).rescale(1)
    await team.workers[0].advance(0)
    append(path, "1\n")
    await team.workers[0].advance(1)
    await team.rescale(2)
    append(path, "2\n")
    assert await team.finish() == ["1", "2"]


async def test_a_first_line_may_be_repaired_and_a_compressed_file_needs_no_line_break(tmp_path):
    append(tmp_path / "a", "bad\n")
    append(tmp_path / "b.gz", gzip.compress(b"2"))
    await (team := following(tmp_path, JsonLinesSource)).begin(2)
    for worker in team.workers:
        await worker.advance(0)
    (tmp_path / "a").write_text("1\n")
    assert (sorted(await team.finish()), team.problems) == ([1, 2], [])
    await team.rescale(3)
    assert sorted(await team.finish()) == [1, 2]


async def test_a_file_whose_first_line_cannot_be_read_fails_every_worker(tmp_path):
    await (team := following(tmp_path)).begin(2)
    append(tmp_path / "a.gz", "this is no gzip\n")
    for worker in team.workers:
        with pytest.raises(ConnectorError, match="damaged or not gzip"):
            await worker.advance()


@pytest.mark.parametrize("header_line", [None, 0])
async def test_a_csv_file_that_lost_its_header_is_refused(tmp_path, header_line):
    await (team := following(tmp_path, CsvSource, columns=["a"], header_line=header_line)).begin(2)
    append(tmp_path / "in", "\0\0\0x\ny\n")
    with nullcontext() if header_line == 0 else pytest.raises(ConnectorError, match="do not share the header"):
        assert await team.finish() == [{"a": "x"}, {"a": "y"}]


async def test_follow_is_switched_on_with_one_worker_and_is_not_switched_off(tmp_path):
    written, follow = fill(tmp_path, files=1), False
    await (team := Team(lambda: LinesSource(tmp_path, follow, poll_interval=1e-9))).begin(2)
    await team.finish()
    follow = True
    for worker in team.workers:
        await worker.stop()
        with pytest.raises(ConnectorError, match="once with one worker"):
            await worker.advance()
    await team.begin(2)
    append(tmp_path / "part-0", "4\n")
    assert await team.finish() == [*written, "4"]
    follow = False
    for worker in team.workers:
        await worker.stop()
        with pytest.raises(ConnectorError, match="keep follow=True"):
            await worker.advance()


async def test_positions_of_format_1_are_divided_and_one_worker_stores_nothing_else_again(tmp_path):
    stored = {}
    for name in "abc":
        append(path := tmp_path / name, text := f"banner\n{name}\n".encode())
        notes = {"name": name, "origin": name, "since_ns": 1, "head": text, "size": len(text)}
        stored[name] = (*place(text, False), {**notes, "identity": (path.stat().st_dev, path.stat().st_ino)})
        append(path, f"{name} more\n")
    await (team := following(tmp_path)).rescale(1)
    team.workers[0].stored = Context(stored).positions
    await team.rescale(3)
    assert sorted(await team.finish()) == ["a more", "b more", "c more"]
    await team.rescale(1)
    assert len(await team.finish()) == len(team.workers[0].stored) == 3
