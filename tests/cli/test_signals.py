from signal import SIGINT, SIGTERM

import pytest

from tests.helpers import read_json_lines

STATE = ["--state", "state", "--interval", "600"]


@pytest.mark.parametrize("signal", [SIGINT, SIGTERM])
def test_a_signal_stops_a_quiet_source_and_publishes_what_was_read(project, tmp_path, signal):
    project.write('flow.source(Quiet(1, 2, 3)).sink(JsonLinesSink("out.jsonl"))')
    worker = project.start(*STATE)
    project.wait_for_file("ready")
    worker.send_signal(signal)
    assert worker.wait(60) == 0
    assert "test stopped after" in project.log and "Traceback" not in project.log
    assert read_json_lines(tmp_path / "out.jsonl") == [1, 2, 3]


@pytest.mark.parametrize("signal", [SIGINT, SIGTERM])
def test_a_stuck_sink_is_left_at_the_deadline_and_gets_its_records_next_time(project, tmp_path, signal):
    project.write("""
        class Stuck(Sink):
            async def write(self, records):
                if not Path("end").exists():
                    await asyncio.Event().wait()
                print(*records, sep="\\n")
        flow.source(Quiet(1, 2, 3)).sink(Stuck())
    """)
    worker = project.start(*STATE, "--stop-timeout", "0.1")
    project.wait_for_file("ready")
    worker.send_signal(signal)
    assert worker.wait(60) == 0
    (tmp_path / "end").touch()
    again = project.run("run", "job.py", *STATE)
    assert again.stdout.split() == ["1", "2", "3"]
    assert "which held 3 records in flight" in again.stderr


def blocking(project, call, *flags, grace=600):
    project.write(f"""
        from flowlet.cli import signals
        signals._GRACE_SECONDS = {grace}
        def block(record):
            Path("blocked").touch()
            {call}
        flow.source(Quiet(1)).map(block).sink(ListSink())
    """)
    worker = project.start(*STATE, *flags)
    project.wait_for_file("blocked")
    return worker


@pytest.mark.parametrize(
    "call",
    [
        "time.sleep(600)",
        # Native code that lets go of the GIL but never returns to Python, like a database driver.
        "import hashlib; hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
    ],
)
def test_a_second_signal_ends_a_blocked_worker(project, call):
    worker = blocking(project, call)
    worker.send_signal(SIGINT)
    project.wait_until(lambda: "SIGINT: stopping" in project.log)
    worker.send_signal(SIGTERM)
    assert worker.wait(60) in (-SIGTERM, 128 + SIGTERM)


def test_a_blocked_worker_gives_up_after_the_deadline(project):
    worker = blocking(project, "time.sleep(600)", "--stop-timeout", "0", grace=0.1)
    worker.send_signal(SIGTERM)
    assert worker.wait(60) == 1
    assert "a call is blocking the stop" in project.log


def test_a_signal_and_its_echo_are_one_clean_stop(project):
    project.write("""
        import signal
        from flowlet.cli import signals
        signals._ECHO_SECONDS = 0.5  # A loaded machine can hold up the echo.
        def as_timeout_does(record):
            os.kill(os.getpid(), signal.SIGTERM)
        signal.signal(signal.SIGALRM, lambda *_: as_timeout_does(None))
        def both(record):
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            as_timeout_does(record)
        flow.source(Quiet(1)).map(both).sink(ListSink())
    """)
    done = project.run("run", "job.py")
    assert done.returncode == 0 and "test stopped after" in done.stderr


def test_signals_to_a_forked_child_do_not_stop_the_worker(project):
    project.write("""
        import multiprocessing
        def fork(record):
            context = multiprocessing.get_context("fork")
            running = context.Event()
            child = context.Process(target=lambda: running.set() or time.sleep(600))
            child.start()
            running.wait()
            child.terminate()
            child.join()
            time.sleep(0.2)
        flow.source(IterableSource([1, 2])).map(fork).sink(ListSink())
    """)
    done = project.run("run", "job.py")
    assert done.returncode == 0 and "test finished after" in done.stderr and "stopping" not in done.stderr


def test_a_signal_ends_a_start_that_hangs(project):
    project.write("""
        class Unreachable(Quiet):
            async def open(self, context):
                Path("opening").touch()
                await asyncio.Event().wait()
        flow.source(Unreachable()).sink(ListSink())
    """)
    worker = project.start(*STATE)
    project.wait_for_file("opening")
    worker.send_signal(SIGTERM)
    assert worker.wait(60) == 0


def test_drain_fires_open_windows(project, tmp_path):
    project.write("""
        counts = flow.source(Quiet(1, 2), time=EventTime(lambda n: n, unit="s")).window(windows.Tumbling(60))
        counts.aggregate(agg.Count()).map("value").sink(JsonLinesSink("out.jsonl"))
    """)
    worker = project.start(*STATE, "--drain")
    project.wait_for_file("ready")
    worker.send_signal(SIGTERM)
    assert worker.wait(60) == 0
    assert read_json_lines(tmp_path / "out.jsonl") == [2]
