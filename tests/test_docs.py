"""Runs the Python in the README and the docs, so that they cannot drift."""

import ast
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

from tests import reference
from tests.pulsar_client import need_pulsar_client
from tests.sketch_library import needs_datasketches

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^```python(?P<no_run> no-run)?\n(?P<code>.*?)^```\n(?:\s*^```text\n# prints\n(?P<printed>.*?)^```)?", re.M | re.S
)


def name_of(page):
    return str(page.relative_to(ROOT))


WITH_CODE = [
    pytest.param(page, id=name_of(page), marks=[needs_datasketches] if page.stem == "aggregators" else [])
    for page in PAGES
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", WITH_CODE)
async def test_code_blocks_run_and_print_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    if page.stem == "pulsar":
        need_pulsar_client()
    monkeypatch.chdir(tmp_path)
    # A real module, so that the page's classes can be pickled.
    module = types.ModuleType(f"docs_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text()
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start("code"))
        code = compile(lines_before + block["code"], page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if block["no_run"]:
            continue
        if inspect.iscoroutine(outcome := eval(code, vars(module))):
            await outcome
        printed = capsys.readouterr().out
        assert block["printed"] in (None, printed), f"the block after line {len(lines_before)} printed:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_api_reference_is_what_make_reference_writes():
    need_pulsar_client()
    assert reference.PAGE.read_text() == reference.page()


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "README.md"
    linked = {(index.parent / file).resolve() for file in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert {page.resolve() for page in index.parent.rglob("*.md") if page != index} <= linked
