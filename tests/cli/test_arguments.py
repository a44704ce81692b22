"""A target that is a function, and its `--set` values."""

import os
import sys
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, NewType, Optional

import pytest
from click.testing import CliRunner

from flowlet import FlowError
from flowlet.api.arguments import BadArguments, bind
from flowlet.cli import main
from flowlet.cluster import Cluster
from tests.helpers import read_json_lines

JOB = """\
from __future__ import annotations
import enum, sys
from pathlib import Path
from typing import TYPE_CHECKING
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource
if TYPE_CHECKING:
    from nowhere import Absent

class Env(enum.Enum):
    STAGING = "staging"
    PRODUCTION = "production"

def make(env: Env, count: int = 2, db_password: str = "", unused: Absent | None = None) -> Flow:
    flow = Flow(env.value)
    numbers = flow.source(IterableSource(range(count))).key_by(int)
    told = numbers.stateful_map(lambda _, n: (None, [n, env.name, db_password, db_password in " ".join(sys.orig_argv)]))
    told.sink(JsonLinesSink("out.jsonl"))
    return flow

def failing(db_password: str):
    raise ValueError(f"cannot log in with {db_password}")

def forgetful():
    Flow("lost")

async def waiting():
    return Flow("late")

plain = make(Env.STAGING)
"""


class Colour(Enum):
    RED = 1


@dataclass
class Limits:
    most: int


class Span(NamedTuple):
    start: int


def converted(kind, text):
    def make(value):
        return value

    make.__annotations__["value"] = kind
    return bind(make, "job.py:make", {"value": text})()


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (str, "007", "007"),
        (str, "[a]", "[a]"),
        (int, "-7", -7),
        (int, "03", 3),
        (float, "2", 2.0),
        (float, ".5", 0.5),
        (int | float, "1.0", 1.0),
        (Decimal, "0.10", Decimal("0.10")),
        (bool, "No", False),
        (bool, "1", True),
        (bytes, "abc", b"abc"),
        (Path, "[old]/a,b", Path("[old]/a,b")),
        (Literal["a", 5], "5", 5),
        (Colour, "1", Colour.RED),
        (Colour, "RED", Colour.RED),
        (int | None, "", None),
        (Optional[Path], "a", Path("a")),  # noqa: UP045
        (str | None, "null", "null"),
        (str | int, "5", 5),
        (datetime, "2026-03-01T00:00Z", datetime(2026, 3, 1, tzinfo=UTC)),
        (date, "2026-03-01", date(2026, 3, 1)),
        (timedelta, "90", timedelta(seconds=90)),
        (timedelta, ".5", timedelta(seconds=0.5)),
        (time, "10:30", time(10, 30)),
        (timedelta, "PT5M", timedelta(minutes=5)),
        (list[int], "1, 2", [1, 2]),
        (list[str], "", []),
        (list[str], '["a,b"]', ["a,b"]),
        (list[Path], '["a"]', [Path("a")]),
        (list[Colour] | None, "RED", [Colour.RED]),
        (Sequence[str], "a,b", ["a", "b"]),
        (tuple[str, int], "a,1", ("a", 1)),
        (tuple[float, ...], "1,2", (1.0, 2.0)),
        (frozenset[int], "1,1", frozenset({1})),
        (Set[int], "1,1", {1}),
        (deque[int], "1", deque([1])),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Limits, '{"most": 1}', Limits(1)),
        (Annotated[int, "a note"], "1", 1),
        (NewType("Port", int), "80", 80),
        ("list[Colour]", "1", [Colour.RED]),
    ],
)
def test_an_annotation_converts_its_text(kind, text, value):
    assert repr(converted(kind, text)) == repr(value)


def test_a_default_without_an_annotation_also_gives_the_type_of_its_items():
    def make(sizes=[1], ports=(80,), address=("host", 80), names=()):  # noqa: B006
        return sizes, ports, address, names

    given = {"sizes": "2,3", "ports": "1,2", "address": "7,7", "names": "1"}
    assert bind(make, "job.py:make", given)() == ([2, 3], (1, 2), ("7", 7), ("1",))


@pytest.mark.parametrize(
    ("kind", "text", "form"),
    [
        (int, "1.5", "a whole number"),
        (bool, "", "true or false"),
        (Literal["a", "b"], "c", "one of a, b"),
        (Colour | None, "blue", "one of RED, 1 or empty"),
        (timedelta, "soon", "seconds, or a duration such as PT5M"),
        (list[int], "1,x", "values with commas between them (a whole number), or a JSON array"),
        (tuple[int, int], "1", "values with commas between them (a whole number), or a JSON array"),
        (Limits, '{"most": "x"}', "a valid Limits, as JSON"),
        (Span, "1", "a valid Span, as JSON"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_without_being_quoted(kind, text, form):
    with pytest.raises(BadArguments) as raised:
        converted(kind, text)
    assert str(raised.value) == f"value of job.py:make must be {form}"
    assert raised.value.__cause__ is None and raised.value.__suppress_context__


def test_every_kind_of_parameter_is_filled():
    def make(first=1, second=2.0, /, third=None, *ignored, last: bool, **rest: int):
        return first, second, third, last, rest

    given = {"second": "5", "third": "3", "last": "yes", "other": "4"}
    assert bind(make, "make", given)() == (1, 5.0, "3", True, {"other": 4})
    assert bind(partial(make, last=False), "make", {"third": [3]})() == (1, 2.0, [3], False, {})


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "made.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda line, **variables: CliRunner().invoke(main, line.split(), env=variables)
    sys.modules.pop("made", None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("made.py:make", "made.py:make needs env: give --set env=VALUE"),
        ("made.py:make --set evn=hunter2", "has no parameter 'evn'. It takes env, count, db_password, unused"),
        ("made.py:make --set env=hunter2", "env of made.py:make must be one of STAGING, PRODUCTION, staging"),
        ("made.py:make --set env=staging --set env=hunter2", "env is given twice"),
        ("made.py:make --set hunter2", "write NAME=VALUE"),
        ("made.py:make --set env=staging --set unused=1", "the annotation of unused in made.py:make cannot be read"),
        ("made.py:plain --set env=hunter2", "is a Flow, and takes no 'env'"),
        ("made.py:forgetful", "returned None, not a Flow"),
        ("made.py:waiting", "is async"),
        ("made.py", "Did you mean made.py:make or made.py:plain?"),
    ],
)
def test_wrong_arguments_are_usage_errors(command, line, message):
    done = command(f"plan {line}")
    assert done.exit_code == 2 and message in done.output and "hunter2" not in done.output


def test_a_failure_shows_the_users_line_and_no_secret(command):
    done = command("plan made.py:failing --set db-password=hunter2-or-3")
    assert done.exit_code == 1 and "in failing" in done.output and "cannot log in with ***" in done.output


def test_variables_stand_in_for_flags(command):
    assert command("plan made.py:make", FLOWLET_SET_ENV="production").output.startswith("flow production")
    assert command("plan made.py:make --set env=staging", FLOWLET_SET_ENV="x").output.startswith("flow staging")
    assert command("plan made.py:plain", FLOWLET_SET_ENV="production").exit_code == 0
    assert "no parameter 'cuont'" in command("plan made.py:make --set env=staging", FLOWLET_SET_CUONT="1").output


@pytest.mark.soak
def test_workers_build_the_flow_of_the_same_values(project, command, monkeypatch):
    monkeypatch.setitem(os.environ, "FLOWLET_SET_COUNT", "20")
    flags = ["--set", "env=production", "--set", "db_password=hunter2-or-3"]
    done = project.run("run", "made.py:make", *flags, "--workers", "2", "--state", "state", "--log-level", "debug")
    assert done.returncode == 0 and "hunter2" not in done.stderr
    rows = [row for path in project.folder.glob("out*.jsonl") for row in read_json_lines(path)]
    assert sorted(rows) == [[number, "PRODUCTION", "hunter2-or-3", False] for number in range(20)]
    assert command("state info state --flow made.py:make --set env=staging").exit_code == 0
    assert "--set needs --flow" in command("state info state --set env=staging").output


async def test_a_cluster_takes_text_and_objects(command, tmp_path):
    async with Cluster("made.py:make", 1, arguments={"env": "staging", "count": 1}) as cluster:
        await cluster.wait()
    assert [row[:2] for row in read_json_lines(tmp_path / "out.jsonl")] == [[0, "STAGING"]]
    with pytest.raises(FlowError, match="must pickle"):
        Cluster("made.py:make", 1, arguments={"env": lambda: None})
    with pytest.raises(FlowError, match="must be a dict"):
        Cluster("made.py:make", 1, arguments=["env=staging"])
