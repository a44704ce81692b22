"""The input of jobs/totals.py, and the check of its output."""

from pathlib import Path

from tests.helpers import read_json_lines, write_json_lines


def feed(project):
    return write_json_lines(project.folder / "in.jsonl", [1, 2, 3, 4])


def check(project):
    rows = read_json_lines(project.folder / "out.jsonl")
    assert sorted(row["total"] for row in rows) == [1, 2, 4, 6]
    assert all(Path(row["by"]).is_relative_to(project.venv.folder) for row in rows), rows


def run(project, *flags, **options):
    feed(project)
    project.run("totals.py", *flags, **options)
    check(project)
