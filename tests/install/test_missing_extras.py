"""Each way to an extra that is not installed ends, before any record is read, in advice that works."""

import json
import shlex
import sys

import pytest

from tests.environments import UV, read_project, user_extras

from . import totals
from .venvs import ON_ONE_WHEEL, Project, call, requirement

pytestmark = ON_ONE_WHEEL

URL = "s3://bucket/job"
# A flow that leaves a file behind as soon as it reads.
PRELUDE = """\
from pathlib import Path
from flowlet import *
from flowlet.cluster import Cluster
from flowlet.connectors import files, sql
from flowlet.connectors.memory import IterableSource, ListSink

flow = Flow("test")
rows = flow.source(IterableSource([{"n": 1}])).map(lambda row: Path("read").touch() or row)
rows.sink(ListSink())
"""
# None of them starts a job.
STATEMENTS = {
    "avro": ["from flowlet.connectors.kafka.avro import AvroDecoder", "from flowlet.connectors.kafka import avro"],
    "frames": [
        "from flowlet.connectors.parquet import ParquetSource",
        "rows.select('n')",
        "rows.with_columns(m='n')",
        "rows.map_frame(lambda frame: frame)",
    ],
    "postgres": ["sql.PostgresSink('postgresql://127.0.0.1:1/db', 't')"],
    "prometheus": ["from flowlet.metrics import Prometheus", "import flowlet.metrics; flowlet.metrics.Prometheus()"],
    "pulsar": ["from flowlet.connectors.pulsar import PulsarSource"],
    "ray": ["Cluster('job.py', workers=2, ray='127.0.0.1:1')"],
    "remote": [
        f"files.JsonLinesSource('{URL}')",
        f"files.CsvSource('{URL}')",
        f"files.LinesSource('{URL}')",
        f"Checkpoints('state', remote='{URL}')",
        "Checkpoints('state', remote=Path('remote').absolute().as_uri())",
        f"Savepoints('{URL}', every=60)",
        f"Job(flow, checkpoints=Checkpoints('state'), from_savepoint='{URL}')",
    ],
    "sketches": ["agg.ApproxCountDistinct('n')"],
    "web": ["from flowlet.web import dashboard"],
}


def in_soak(*values):
    """Each takes a process, and these share their code with one that `make test` runs."""
    return pytest.param(*values, marks=pytest.mark.soak)


def advice_in(message, extra):
    assert f"needs the extra `{extra}`" in message
    command = message.rpartition("run: ")[2].strip()
    assert command == f"pip install 'flowlet-dataflow[{extra}]'"
    return shlex.split(command)


def refused(project, extra, command, job=PRELUDE):
    (project.folder / "job.py").write_text(job)
    done = project.flowlet(*command.split())
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1, done.stderr
    assert not {"read", "state"} & {path.name for path in project.folder.iterdir()}
    return advice_in(done.stderr, extra)


@pytest.fixture(scope="module")
def raised(bare_venv, tmp_path_factory):
    project = Project(bare_venv, tmp_path_factory.mktemp("attempts"))
    programs = [PRELUDE + statement for each in STATEMENTS.values() for statement in each]
    return json.loads(project.python(project.add("attempts.py"), *programs))


@pytest.mark.parametrize("extra", user_extras(read_project()))
def test_an_import_or_a_constructor(raised, extra):
    for statement in STATEMENTS[extra]:
        error = raised[PRELUDE + statement]
        advice_in(error["message"], extra)
        assert error["catchable"], statement


@pytest.mark.parametrize("extra", STATEMENTS)
def test_a_flows_file(bare, extra):
    refused(bare, extra, "run job.py --state state", PRELUDE + STATEMENTS[extra][0])


@pytest.mark.parametrize(
    ("extra", "module"),
    [
        ("frames", "polars"),
        in_soak("prometheus", "prometheus_client"),
        in_soak("pulsar", "pulsar"),
        in_soak("remote", "obstore.store"),
    ],
)
def test_a_file_that_imports_the_library_itself(bare, extra, module):
    refused(bare, extra, "run job.py", f"import {module}\n{PRELUDE}")


@pytest.mark.parametrize(
    "command", ["run job.py:make --workers 2 --state state", in_soak("run job.py:make"), in_soak("plan job.py:make")]
)
def test_a_function_that_makes_the_flow(bare, command):
    refused(bare, "sketches", command, f"{PRELUDE}def make():\n    agg.ApproxCountDistinct()")


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("web", "run job.py --state state --http 0"),
        ("ray", "run job.py --workers 2 --ray 127.0.0.1:1"),
        ("prometheus", "run job.py --state state --report flowlet.metrics:Prometheus"),
        ("remote", f"run job.py --remote {URL}"),
        ("remote", f"run job.py --state state --from-savepoint {URL}"),
        ("remote", f"plan job.py --state {URL}"),
        ("remote", f"state info {URL}"),
        in_soak("remote", f"run job.py --state state --savepoints {URL}"),
        in_soak("remote", f"run job.py --state state --http 0 --token secret --http-savepoints {URL}"),
        in_soak("remote", f"run job.py --state state --workers 2 --from-savepoint {URL}"),
        in_soak("remote", f"plan job.py --remote {URL}"),
        in_soak("remote", f"plan job.py --from-savepoint {URL}"),
        in_soak("remote", f"state dump {URL} step"),
        in_soak("remote", f"state verify {URL}"),
        in_soak("remote", f"state compact {URL}"),
        in_soak("remote", f"state savepoint . {URL}"),
    ],
)
def test_a_flag(bare, extra, command):
    refused(bare, extra, command)


def test_another_missing_module_keeps_its_traceback(bare):
    (bare.folder / "job.py").write_text("import pandas")
    error = bare.flowlet("run", "job.py").stderr
    assert 'job.py", line 1' in error and "No module named 'pandas'" in error and "extra" not in error


@pytest.mark.soak
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("origin", ["git", "wheel"], indirect=True)
def test_the_advice_works_although_the_package_index_lacks_flowlet(install, origin, installer):
    project = install(requirement(origin))
    _, *arguments = refused(project, "prometheus", "run job.py", STATEMENTS["prometheus"][0])
    if installer == "pip":
        call(sys.executable, "-m", "pip", "--python", project.venv.python, *arguments, **project.options())
    else:
        call(*UV, "pip", *arguments, "--python", project.venv.python, **project.options())
    totals.feed(project)
    project.add("totals.py")
    project.python(project.add("scraped.py"))
    totals.check(project)
