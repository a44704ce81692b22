import os
import pty
import re
import select
import subprocess
from contextlib import suppress

import pytest

from tests.helpers import read_json_lines, write_json_lines

COPY = 'flow.source(JsonLinesSource("in.jsonl"), name="in").sink(JsonLinesSink("out.jsonl"), name="out")'


def test_a_run_logs_plainly_sums_up_and_stays_finished(project, tmp_path):
    project.write(COPY)
    write_json_lines(tmp_path / "in.jsonl", range(1500))
    done = project.run("run", "job.py", "--state", "state", python=["-X", "importtime"])
    assert (done.returncode, done.stdout) == (0, "")
    assert re.search(r"test finished after .*\n.*\n +in +1,500 +1,500 +0 +0\n", done.stderr)
    assert "\x1b" not in done.stderr and not re.search(r"\| +rich\b", done.stderr)

    again = project.run("run", "job", "--state", "state")
    assert again.returncode == 0 and "already finished" in again.stderr
    assert read_json_lines(tmp_path / "out.jsonl") == list(range(1500))


def test_flags_reach_the_job(project):
    project.write("""
        import flowlet.job.job
        build = flowlet.job.job.Job.__init__
        flowlet.job.job.Job.__init__ = lambda job, flow, **options: print(options) or build(job, flow, **options)
        flow.source(IterableSource([1]), name="a").sink(ListSink())
    """)
    flags = (
        "--state s --interval 2 --mode aligned --min-pause 3 --checkpoint-timeout 40 --lock-timeout 5 "
        "--cache-bytes 6000000 --drop-state a --batch-size 7 --capacity 8 --capacity-bytes 9000 --no-chaining"
    )
    done = project.run("run", "job.py", *flags.split())
    assert done.returncode == 0, done.stderr
    assert "interval=2.0, mode='aligned', min_pause=3.0, timeout=40.0, lock_timeout=5.0" in done.stdout
    assert "cache_bytes=6000000" in done.stdout
    assert (
        "'drop_state': ('a',), 'rewind_to': None, 'batch_size': 7, 'capacity': 8, 'capacity_bytes': 9000" in done.stdout
    )
    assert "'chaining': False" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rewind-to 2020-03-01T00:00Z", "--rewind-to needs --state"),
        ("--state s --rewind-to 2020-03-01", "not a time with its offset"),
        ("--mode aligned", "--mode needs --state"),
        ("--state s --interval 0", "at least a millisecond"),
    ],
)
def test_bad_flags_are_usage_errors(project, flags, message):
    done = project.run("run", "job.py", *flags.split())
    assert done.returncode == 2 and message in done.stderr


def test_a_failing_function_shows_its_own_frames_once(project):
    project.write("""
        def invert(n):
            return 1 / n
        flow.source(IterableSource([1, 0])).map(invert, name="invert").sink(ListSink())
    """)
    done = project.run("run", "job.py")
    assert done.returncode == 1
    assert done.stderr.count("step 'invert' failed on 0") == 1
    assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', done.stderr) == [("job.py", "invert")]
    assert "test failed after" in done.stderr
    assert "/flowlet/operators/" in project.run("run", "job.py", "--log-level", "debug").stderr


@pytest.mark.parametrize(("content", "message"), [(b"1\n{oops\n", "in.jsonl, line 2"), (None, "does not exist")])
def test_bad_input_has_no_traceback(project, tmp_path, content, message):
    project.write(COPY)
    if content:
        (tmp_path / "in.jsonl").write_bytes(content)
    done = project.run("run", "job.py")
    assert done.returncode == 1
    assert done.stderr.count(message) == 1 and "Traceback" not in done.stderr


def test_a_second_worker_is_refused_with_the_holders_pid(project):
    project.write("flow.source(Quiet()).sink(ListSink())")
    first = project.start("--state", "state")
    project.wait_for_file("ready")
    second = project.run("run", "job.py", "--state", "state")
    assert second.returncode == 1
    assert str(first.pid) in second.stderr and "Traceback" not in second.stderr


def test_a_terminal_gets_a_bar_that_follows_the_backlog(project, tmp_path):
    project.write("""
        class Quarter(Quiet):
            async def open(self, context):
                context.report_backlog({"": 400})
            async def read(self, context):
                while not Path("go").exists():
                    await asyncio.sleep(0.01)
                context.report_backlog({"": 300})
                print("data")
                async for chunk in super().read(context):
                    yield chunk
        flow.source(Quarter(1, 2, 3), name="[/red]:smile:").sink(ListSink())
    """)
    terminal, its_end = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100", "LANG": "C.UTF-8"}
    worker = project.start(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=its_end, env=environment)
    os.close(its_end)
    shown = bytearray()

    def shows(pattern):
        with suppress(OSError):  # The worker has closed the terminal.
            if select.select([terminal], [], [], 0)[0]:
                shown.extend(os.read(terminal, 1 << 16))
        return re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="ignore")))

    project.wait_until(lambda: shows(r"\[/red\]:smile: .* 0% 0 records"))
    (tmp_path / "go").touch()
    project.wait_until(lambda: shows(r"━.* 25% 3 records"))
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor is hidden"
    (tmp_path / "end").touch()
    project.wait_until(lambda: shows("test finished after"))
    assert (worker.communicate()[0], worker.returncode) == (b"data\n", 0)
    os.close(terminal)
