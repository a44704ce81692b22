"""Real virtual environments, which have only what the package declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.environments import UV

ON_ONE_WHEEL = pytest.mark.xdist_group("install")
JOBS = Path(__file__).with_name("jobs")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def requirement(url, *extras):
    return f"flowlet-dataflow[{','.join(extras)}] @ {url}"


def apart(variables):
    """PYTHONPATH and its like would lend it the checkout or the development environment."""
    return {name: value for name, value in variables.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}


class Venv:
    """It is removed at the end, since some take hundreds of megabytes."""

    def __init__(self, folder, *requirements):
        self.folder, self._requirements = folder, requirements
        self.python, self.flowlet = folder / "bin" / "python", folder / "bin" / "flowlet"

    def __enter__(self):
        call(*UV, "venv", "--no-project", "--python", sys.executable, self.folder, cwd=self.folder.parent)
        call(*UV, "pip", "install", "--python", self.python, *self._requirements, cwd=self.folder.parent)
        return self

    def __exit__(self, *error):
        shutil.rmtree(self.folder)


class Project:
    """A user's folder, and the environment that runs its programs."""

    def __init__(self, venv, folder):
        self.venv, self.folder = venv, folder

    def options(self, variables=os.environ):
        return {"cwd": self.folder, "env": apart(variables), "stdin": subprocess.DEVNULL}

    def flowlet(self, *arguments, variables=os.environ):
        command = [self.venv.flowlet, *arguments]
        return subprocess.run(command, capture_output=True, text=True, **self.options(variables))

    def python(self, *arguments):
        return call(self.venv.python, *arguments, **self.options())

    def add(self, job):
        return Path(shutil.copy(JOBS / job, self.folder)).name

    def run(self, job, *flags, variables=os.environ, **arguments):
        settings = [f"--set={name}={value}" for name, value in arguments.items()]
        done = self.flowlet("run", self.add(job), *flags, *settings, variables=variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done
