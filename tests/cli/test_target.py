import pytest

from tests.helpers import read_json_lines, write_json_lines

FLOW = "flow.source(IterableSource([1])).sink(ListSink())\n"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nothing.py", "there is no file nothing.py"),
        ("no.such.module", "there is no file or module no.such.module"),
        ("job.py:other", "job.py has nothing named 'other'. Did you mean job.py:flow?"),
        ("job:Path", "'Path' in job is a type, not a Flow"),
        ("queue.py", "'queue' is the name of another module"),
        ("click.py", "'click' is the name of another module"),
    ],
)
def test_a_wrong_target_is_a_usage_error(project, target, message):
    # Not in the working directory, which `python -m` searches before the standard library.
    project.write(FLOW, "job.py")
    if "another" in message:
        project.write(FLOW, target := f"jobs/{target}")
    done = project.run("run", target)
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def (", "SyntaxError"),
        ("flow.source([1])", "is not a flowlet.Source"),
    ],
)
def test_an_error_while_loading_points_to_the_users_line(project, code, message):
    project.write(code)
    done = project.run("run", "job")
    assert done.returncode == 1 and message in done.stderr
    assert done.stderr.count('File "') == done.stderr.count('job.py", line') >= 1


@pytest.mark.parametrize("package", [False, True], ids=["folder", "package"])
def test_stored_classes_load_however_the_file_is_given(project, tmp_path, package):
    project.write("STEP = 1", "jobs/sibling.py", prelude="")
    if package:
        project.write("", "jobs/__init__.py", prelude="")
    code = f"""
        import signal
        from dataclasses import dataclass
        from sibling import STEP
        if __package__:
            from . import sibling

        @dataclass
        class Tally:
            runs: int

        class OnePerRun(Source):
            async def read(self, context):
                yield Chunk([0], 1)
                os.kill(os.getpid(), signal.SIGTERM)
                await asyncio.Event().wait()

        def count(tally, record):
            assert tally is None or type(tally) is Tally
            tally = Tally((tally.runs if tally else 0) + STEP)
            return tally, [Tally.__module__, tally.runs]

        flow.source(OnePerRun()).key_by(str).stateful_map(count).sink(JsonLinesSink({str(tmp_path / "out.jsonl")!r}))
    """
    project.write(code, "jobs/tally.py")
    for target, cwd in [("jobs/tally.py", "."), ("jobs.tally:flow", "."), ("tally.py", "jobs")]:
        done = project.run("run", target, "--state", tmp_path / "state", cwd=cwd)
        assert done.returncode == 0, done.stderr
    name = "jobs.tally" if package else "tally"
    assert read_json_lines(tmp_path / "out.jsonl") == [[name, 1], [name, 2], [name, 3]]


def test_a_file_name_need_not_be_an_identifier(project, tmp_path):
    write_json_lines(tmp_path / "in.jsonl", [1])
    code = """
        class Seen: ...
        main = flow
        main.source(JsonLinesSource("in.jsonl")).key_by(str).stateful_map(lambda _, n: (Seen(), n)).sink(ListSink())
        if __name__ == "__main__":
            raise SystemExit("run as a script")
    """
    project.write(code, "my jobs/nightly-1.2.py")
    done = project.run("run", "my jobs/nightly-1.2.py:main", "--state", "state")
    assert done.returncode == 0, done.stderr
