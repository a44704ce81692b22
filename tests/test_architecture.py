"""The pages on the internals name only modules and classes that exist, and show the layers that the linter holds."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ARCHITECTURE = ROOT / "docs/architecture.md"
PAGES = [ARCHITECTURE, ROOT / "docs/internals/format.md"]
FOLDERS = [ROOT / "flowlet", ROOT / "connectors"]
PATH = re.compile(r"([a-z0-9_]+/)+|([a-z0-9_]+/)*\w+\.py")
CLASS = re.compile(r"(?!True|False|None)([A-Z][a-z]+)+")


def named_in(page, pattern):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    names = {name for name in re.findall(r"`([^`]+)`", prose) if pattern.fullmatch(name)}
    assert names
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_paths_that_a_page_names_exist(page):
    found_in = {path: [(folder / path).exists() for folder in (ROOT, *FOLDERS)] for path in named_in(page, PATH)}
    assert [path for path, found in found_in.items() if not any(found)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_classes_that_a_page_names_exist(page):
    source = "\n".join(file.read_text() for folder in FOLDERS for file in folder.rglob("*.py"))
    assert named_in(page, CLASS) - set(re.findall(r"^class (\w+)", source, flags=re.M)) == set()


def test_the_table_of_packages_has_the_layers_of_the_linter():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    section = ARCHITECTURE.read_text().partition("\n## Packages\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, flags=re.M)
    assert [re.findall(r"\w+", row) for row in rows] == [re.findall(r"\w+", layer) for layer in layers]
