import shutil
import sys
from contextlib import ExitStack

import pytest

from tests.environments import ROOT, UV

from .venvs import Project, Venv, call


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout") / "flowlet"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    # With the real .gitignore, which must not hide a module.
    shutil.copy(ROOT / ".gitignore", copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, cwd=checkout)
    [built] = folder.glob("flowlet_dataflow-*-py3-none-any.whl")
    return built


@pytest.fixture(params=["wheel", "git"])
def origin(request, wheel, checkout):
    return wheel.as_uri() if request.param == "wheel" else f"git+{checkout.as_uri()}"


@pytest.fixture(scope="session")
def bare_venv(wheel, tmp_path_factory):
    with Venv(tmp_path_factory.mktemp("bare") / "venv", wheel) as venv:
        yield venv


@pytest.fixture
def bare(bare_venv, tmp_path):
    """A project that has the wheel, and no extra."""
    return Project(bare_venv, tmp_path)


@pytest.fixture
def install(tmp_path):
    """Makes a project with an environment of its own."""
    with ExitStack() as stack:

        def install(*requirements):
            (folder := tmp_path / "project").mkdir()
            return Project(stack.enter_context(Venv(tmp_path / "venv", *requirements)), folder)

        yield install
