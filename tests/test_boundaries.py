import pytest

from tests.boundaries import violations

OWNER = """
_LIMIT = 3

class Task:
    def __init__(self):
        self.moved = self._paused = False

    def _step(self): ...

class Counters:
    late: int = 0
"""


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("task._paused", "uses _paused"),
        ("task._step()", "uses _step"),
        ("from flowlet.runtime.task import _LIMIT", "uses _LIMIT"),
        ("class Own(Task):\n def look(self): return self._paused", "uses _paused"),
        ("tasks[0].moved = True", "assigns to moved"),
        ("del task.moved", "assigns to moved"),
    ],
)
def test_reaching_into_a_package_is_refused_from_outside_it_only(code, complaint):
    [found] = violations({"flowlet.runtime.task": OWNER, "flowlet.checkpoint.budget": code})
    assert found.startswith("flowlet.checkpoint.budget:") and f"{complaint}, which belongs to flowlet.runtime" in found
    assert not list(violations({"flowlet.runtime.task": OWNER, "flowlet.runtime.reader": code}))


@pytest.mark.parametrize("code", ["print(task.moved)", "counters.late += 1", "row._replace(a=1)"])
def test_public_reads_open_records_and_other_libraries_are_allowed(code):
    assert not list(violations({"flowlet.runtime.task": OWNER, "flowlet.checkpoint.budget": code}))
