"""What the wheel holds and declares."""

import json
import os
import shutil
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.embedding.server import CLICKS_CAN_RUN
from tests.environments import UV, off_their_floors, read_project, user_extras
from tests.test_exports import EXPORTS

from . import totals
from .venvs import ON_ONE_WHEEL, call, requirement

pytestmark = ON_ONE_WHEEL

# What the extras bring. Without them, nothing else may be missing.
OPTIONAL = {"asyncpg", "fastavro", "httpx", "obstore", "polars", "prometheus_client", "pyarrow", "ray", "starlette"}
OPTIONAL |= {"pulsar", "_pulsar"}


def test_it_holds_every_module_and_nothing_else(checkout, wheel):
    expected = {"flowlet/py.typed"}
    expected |= {path.relative_to(checkout).as_posix() for path in checkout.glob("flowlet/**/*.py")}
    expected |= {f"flowlet/{path.relative_to(checkout).as_posix()}" for path in checkout.glob("connectors/**/*.py")}
    expected |= {path.relative_to(checkout).as_posix() for path in checkout.glob("flowlet/web/static/*")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("flags", [[], ["--workers=2"]], ids=["one process", "two workers"])
def test_it_runs_a_job_with_no_extra(bare, flags):
    totals.run(bare, "--state=state", *flags)


def test_a_git_url_installs_what_runs_a_job(install, checkout):
    totals.run(install(requirement(f"git+{checkout.as_uri()}")), "--state=state")


def test_no_module_imports_what_is_not_declared(bare):
    lacking = json.loads(bare.python(bare.add("imports.py")))
    assert {name: each["module"] for name, each in lacking.items() if each["module"] not in OPTIONAL} == {}
    public = {name: each["explained"] for name, each in lacking.items() if name in EXPORTS}
    connectors = [f"flowlet.connectors.{name}" for name in ("kafka.avro", "parquet", "pulsar")]
    assert public == dict.fromkeys(["flowlet.web", *connectors], True)


def test_with_every_extra_it_resolves_beside_a_services_older_libraries(wheel, tmp_path):
    theirs = {"httpx": "0.28", "rich": "13.9", "click": "8.1", "anyio": "4.9"}
    wanted = [requirement(wheel.as_uri(), *user_extras(read_project())), *(f"{n}=={at}.*" for n, at in theirs.items())]
    # For the oldest Python, since the newest lacks some wheels.
    target = ["--python", sys.executable, "--python-version", "3.11", "--only-binary", ":all:"]
    resolve = [*UV, "pip", "compile", "-", *target, "--no-header", "--no-annotate", "--output-file", "chosen"]
    call(*resolve, input="\n".join(wanted), cwd=tmp_path)
    chosen = {each.name: each.specifier for each in map(Requirement, (tmp_path / "chosen").read_text().splitlines())}
    assert all(str(chosen[name]).startswith(f"=={at}.") for name, at in theirs.items()), chosen
    assert {"flowlet-dataflow", "asyncpg", "fastavro", "uvicorn"} <= chosen.keys()


def test_the_lowest_run_notices_what_is_not_at_its_floor():
    declared = ["A_b>=1.2", "c>=2,<3", "d>=1", "e>=1; python_version < '3'"]
    wrong = off_their_floors(map(Requirement, declared), {"a-b": Version("1.2.0"), "c": Version("2.1")})
    assert wrong == ["c is 2.1, and its floor is 2", "d is missing, and its floor is 1"]


@pytest.mark.soak
def test_the_examples_type_check_against_it(wheel, checkout, tmp_path):
    # The examples' own libraries are those of the development environment.
    call(*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path / "site", wheel)
    project = shutil.copytree(checkout / "examples", tmp_path / "project" / "examples").parent
    shutil.copy(checkout / "tests" / "typed_flow.py", project)
    if not CLICKS_CAN_RUN:
        for service in ("clicks", "metering"):
            (project / "examples" / service / "app.py").unlink()
    mypy = [sys.executable, "-m", "mypy", "--strict", "--disable-error-code", "import-untyped", "."]
    assert "Success" in call(*mypy, cwd=project, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
