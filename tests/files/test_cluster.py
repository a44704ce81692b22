"""Followed files on real workers."""

from flowlet import Checkpoints
from flowlet.cluster import Cluster
from tests.files.parts import write
from tests.files.test_follow import rotate
from tests.helpers import read_json_lines, until

FLOW = """
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource

flow = Flow("logs")
flow.source(JsonLinesSource({logs!r}, follow=True, poll_interval=0.01)).sink(JsonLinesSink({out!r}))
"""


async def test_rotated_logs_are_read_once_by_two_workers_and_then_by_one(tmp_path):
    logs, out, written = [tmp_path / "logs" / name / "app.log" for name in "ab"], tmp_path / "out.jsonl", []
    (tmp_path / "job.py").write_text(FLOW.format(logs=str(tmp_path / "logs" / "*" / "app.log"), out=str(out)))

    def add():
        for log in logs:
            log.parent.mkdir(parents=True, exist_ok=True)
            write(log, f"{len(written)}\n")
            written.append(len(written))

    add()
    for workers in (2, 1):
        checkpoints = Checkpoints(tmp_path / "state", interval=0.02)
        async with Cluster(f"{tmp_path / 'job.py'}:flow", workers=workers, checkpoints=checkpoints):
            for how in ("rename", "copy", "rename and gzip"):
                add()
                for log in logs:
                    rotate(log, how)
                add()
                await until(lambda: out.read_text().count("\n") >= len(written))
        add()
    assert sorted(read_json_lines(out)) == written[:-2]
