"""Records whose fields are not exactly the header's."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from flowlet import StepError
from flowlet.connectors.files import CsvSink
from tests.files.parts import run_sink, start_and_commit


@dataclass
class Document:
    _id: int
    a: int


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


@pytest.mark.parametrize("columns", [None, ["a", "=b"]])
async def test_a_missing_field_is_an_empty_cell_also_in_the_first_record_of_a_later_run(path, columns):
    position = await start_and_commit(CsvSink(path, columns=columns), None, [[{"a": 1, "=b": 2}, {"a": 3}, {}]])
    await start_and_commit(CsvSink(path, columns=columns), position, [[{"=b": 4}, {"=b": 6, "a": 5}]])
    await run_sink(CsvSink(path, "append", columns=columns), [{"a": 7}])
    assert path.read_text().splitlines() == ["a,'=b", "1,2", "3,", ",", ",4", "5,6", "7,"]


@pytest.mark.parametrize("record", [{"c": 3}, {"a": 1, "_id": 2}, {"a": 1, None: 2}])
async def test_a_field_without_a_column_is_not_dropped(path, record):
    with pytest.raises(StepError, match=r"unexpected: \[('c'|'_id'|None)\]"):
        await run_sink(CsvSink(path), [{"a": 1, "b": 2}, record])


async def test_a_short_record_encoded_before_a_recovered_first_commit_does_not_narrow_the_header(path):
    context, before, after = SimpleNamespace(position=None, checkpointing=False), CsvSink(path), CsvSink(path)
    position = await after.open(context)
    for rows in ([before.encode({"a": 1, "b": 2})], [after.encode({"b": 3})]):
        position = await after.commit(SimpleNamespace(position=position, batches=[rows].__iter__))
    await after.commit(SimpleNamespace(position=position, batches=[[after.encode({"a": 4, "b": 5})]].__iter__))
    await after.close()
    assert path.read_text().splitlines() == ["a,b", "1,2", ",3", "4,5"]


async def test_a_file_begun_without_a_dataclass_s_underscored_field_goes_on_with_one_warning(path, caplog):
    position = await start_and_commit(CsvSink(path), None, [[{"a": 1}]])
    await start_and_commit(CsvSink(path), position, [[Document(8, 2), Document(9, 3)]])
    assert path.read_text().splitlines() == ["a", "1", "2", "3"]
    assert caplog.text.count("no column for ['_id']") == 1
