"""A wheel and a git URL, installed outside the checkout, run a job, and fit beside a service's own libraries."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.embedding.server import CLICKS_CAN_RUN
from tests.environments import off_their_floors, read_project, user_extras
from tests.helpers import read_json_lines, write_json_lines

pytestmark = pytest.mark.xdist_group("install")

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
JOB = """
import flowlet
from flowlet.connectors import files

print(flowlet.__file__, files.__file__, sep="\\n")
flow = flowlet.Flow("installed")
totals = flow.source(files.JsonLinesSource("in.jsonl")).key_by(lambda n: n % 2)
totals.stateful_map(lambda total, n: ((total or 0) + n,) * 2).sink(files.JsonLinesSink("out.jsonl"))
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout") / "flowlet"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    # With the real .gitignore, which must not hide a module.
    shutil.copy(ROOT / ".gitignore", copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """It builds with the declared requirements, fetched once and not for each build."""
    tools = tmp_path_factory.mktemp("tools")
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    call(*PIP, "install", "--no-compile", "--target", tools, *required)
    environment = {**os.environ, "PYTHONPATH": str(tools)}
    return lambda *arguments: call(*PIP, *arguments, "--no-deps", "--no-build-isolation", cwd=tools, env=environment)


@pytest.fixture(scope="module")
def wheel(pip, checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, checkout)
    [built] = folder.glob("flowlet_dataflow-*-py3-none-any.whl")
    return built


def assert_installs_and_runs(pip, requirement, folder):
    site = folder / "site"
    # -S leaves out .pth files, and so the editable install. The dependencies are plain folders.
    python = [sys.executable, "-S"]
    paths = [str(site), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}}
    assert call(*python, "-c", "import importlib.util as u; print(u.find_spec('flowlet'))", **options) == "None\n"

    pip("install", "--no-compile", "--target", site, requirement)
    (folder / "job.py").write_text(JOB)
    write_json_lines(folder / "in.jsonl", [1, 2, 3, 4])
    imported = call(*python, site / "bin" / "flowlet", "run", "job.py", "--state", "state", **options)

    assert imported.splitlines() == [f"{site}/flowlet/__init__.py", f"{site}/flowlet/connectors/files/__init__.py"]
    assert read_json_lines(folder / "out.jsonl") == [1, 2, 4, 6]


def test_the_wheel_holds_every_module_and_nothing_else(checkout, wheel):
    expected = {"flowlet/py.typed"}
    expected |= {path.relative_to(checkout).as_posix() for path in checkout.glob("flowlet/**/*.py")}
    expected |= {f"flowlet/{path.relative_to(checkout).as_posix()}" for path in checkout.glob("connectors/**/*.py")}
    expected |= {path.relative_to(checkout).as_posix() for path in checkout.glob("flowlet/web/static/*")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_an_installed_wheel_runs_a_job(pip, wheel, tmp_path):
    assert_installs_and_runs(pip, wheel, tmp_path)


def test_an_installed_git_url_runs_a_job(pip, checkout, tmp_path):
    assert_installs_and_runs(pip, f"git+{checkout.as_uri()}", tmp_path)


def test_the_wheel_with_every_extra_resolves_beside_a_services_older_libraries(wheel, tmp_path):
    theirs = {"httpx": "0.28", "rich": "13.9", "click": "8.1", "anyio": "4.9"}
    wanted = [f"{wheel}[{','.join(user_extras(read_project()))}]", *(f"{name}=={at}.*" for name, at in theirs.items())]
    # For the oldest Python, since the newest lacks some wheels.
    target = ["--python-version", "3.11", "--only-binary", ":all:", "--target", tmp_path]
    report = json.loads(call(*PIP, "install", "--dry-run", "--ignore-installed", "--report", "-", *target, *wanted))
    chosen = {each["metadata"]["name"]: Version(each["metadata"]["version"]) for each in report["install"]}
    assert {name: f"{chosen[name].major}.{chosen[name].minor}" for name in theirs} == theirs
    assert {"flowlet-dataflow", "asyncpg", "fastavro", "uvicorn"} <= chosen.keys()


def test_the_lowest_run_notices_what_is_not_at_its_floor():
    declared = ["A_b>=1.2", "c>=2,<3", "d>=1", "e>=1; python_version < '3'"]
    wrong = off_their_floors(map(Requirement, declared), {"a-b": Version("1.2.0"), "c": Version("2.1")})
    assert wrong == ["c is 2.1, and its floor is 2", "d is missing, and its floor is 1"]


def test_the_examples_type_check_against_the_installed_wheel(pip, wheel, checkout, tmp_path):
    pip("install", "--no-compile", "--target", tmp_path / "site", wheel)
    project = shutil.copytree(checkout / "examples", tmp_path / "project" / "examples").parent
    shutil.copy(checkout / "tests" / "typed_flow.py", project)
    if not CLICKS_CAN_RUN:
        for service in ("clicks", "metering"):
            (project / "examples" / service / "app.py").unlink()
    mypy = [sys.executable, "-m", "mypy", "--strict", "--disable-error-code", "import-untyped", "."]
    assert "Success" in call(*mypy, cwd=project, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
