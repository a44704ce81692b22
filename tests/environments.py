"""Makes the environments of `make test-lowest` and `make test-newest`, from what pyproject.toml allows."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]
NO_PYTHON = (
    "There is no newest Python to test on. Name one, as in `make test-newest NEWEST_PYTHON=python3.15`, "
    "or install micromamba, which then fetches it from conda-forge"
)


def read_project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def user_extras(project):
    return {name: lines for name, lines in project["optional-dependencies"].items() if name != "dev"}


def allowed(project):
    """What users get, with every extra."""
    lines = [*project["dependencies"], *(line for extra in user_extras(project).values() for line in extra)]
    return [Requirement(line) for line in dict.fromkeys(lines)]


def floor(requirement):
    floors = [each.version for each in requirement.specifier if each.operator == ">="]
    if len(floors) != 1:
        sys.exit(f"{requirement} in pyproject.toml must have one floor, written with >=")
    return Version(floors[0])


def off_their_floors(requirements, installed):
    return [
        f"{each.name} is {installed.get(canonicalize_name(each.name), 'missing')}, and its floor is {floor(each)}"
        for each in requirements
        if (each.marker is None or each.marker.evaluate())
        and installed.get(canonicalize_name(each.name)) != floor(each)
    ]


def make_lowest(folder):
    """On the Python that runs this."""
    requirements = allowed(read_project())
    # Exact, so that a tool which needs more gives way, and does not quietly lift a floor.
    floors = [_with(each, f"=={floor(each)}") for each in requirements]
    # A floor that needs a compiler is none.
    installed = _install(folder, sys.executable, floors, "--only-binary=:all:")
    if wrong := off_their_floors(requirements, installed):
        sys.exit("\n".join(wrong))


def make_newest(folder, python=None):
    python = python or _fetch_python(Path(folder, "python").absolute())
    _install(folder, python, [_with(each, str(each.specifier)) for each in allowed(read_project())])


def _fetch_python(prefix):
    if not shutil.which("micromamba"):
        sys.exit(NO_PYTHON)
    shutil.rmtree(prefix, ignore_errors=True)
    _run("micromamba", "create", "--quiet", "--yes", "-p", prefix, "--override-channels", "-c", "conda-forge", "python")
    return prefix / "bin" / "python"


def _install(folder, python, constraints, *options):
    """The `dev` extra names the tools, and each takes the newest version that fits."""
    project = read_project()
    # Anew each time, since what is installed would count as fitting.
    for old in ("bin", "lib"):
        shutil.rmtree(Path(folder, old), ignore_errors=True)
    _run(*UV, "venv", "--allow-existing", "--seed", "--no-python-downloads", "--python", python, folder)
    (limits := Path(folder, "constraints.txt")).write_text("\n".join(constraints))
    tools = [_with(Requirement(line), "", extras=True) for line in project["optional-dependencies"]["dev"]]
    inside = ["--python", Path(folder, "bin", "python")]
    _run(*UV, "pip", "install", *inside, *options, "--constraints", limits, "--editable", ROOT, *tools)
    listed = json.loads(_run(*UV, "pip", "list", *inside, "--format", "json"))
    installed = {canonicalize_name(each["name"]): Version(each["version"]) for each in listed}
    names = sorted({canonicalize_name(each.name) for each in allowed(project)} & installed.keys())
    print(_run(inside[1], "--version").strip(), *(f"{name} {installed[name]}" for name in names), sep=", ")
    return installed


def _with(requirement, specifier, *, extras=False):
    changed = Requirement(str(requirement))
    changed.specifier, changed.extras = SpecifierSet(specifier), requirement.extras if extras else set()
    return str(changed)


def _run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout or done.returncode)
    return done.stdout


if __name__ == "__main__":
    {"lowest": make_lowest, "newest": make_newest}[sys.argv[1]](*sys.argv[2:])
