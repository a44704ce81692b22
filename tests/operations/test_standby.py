import signal

from tests.cli.conftest import project  # noqa: F401
from tests.helpers import read_json_lines

RECORDS = 3000

FLOW = f"""
    class Numbers(Source):
        "Each worker reads on to a little past the next third."
        async def read(self, context):
            start = context.positions.get("", 0)
            for number in range(start, min(start - start % 1000 + 1200, {RECORDS}), 10):
                yield Chunk(list(range(number, number + 10)), number + 10)
                await asyncio.sleep(0.001)
            while not Path("end").exists():
                await asyncio.sleep(0.01)

    def count(seen, number):
        return (seen or 0) + 1, [number, seen or 0, os.getpid()]

    flow.source(Numbers()).key_by(lambda number: number % 7).stateful_map(count).sink(JsonLinesSink("out"))
"""


def test_one_standby_at_a_time_takes_over_from_a_killed_leader_and_the_output_is_exact(project):  # noqa: F811
    def lines():
        return (project.folder / "out").read_text().count("\n") if (project.folder / "out").exists() else 0

    def holder():
        return workers.get((project.folder / "state" / "pid").read_text())

    project.write(FLOW)
    options = ["--state", "state", "--interval", "0.01", "--lock-timeout", "inf"]
    workers = {str(worker.pid): worker for worker in [project.start(*options) for _ in range(3)]}
    leaders = []
    for share in (1, 2):
        project.wait_until(lambda: lines() >= share * 1000)  # noqa: B023
        leaders.append(holder())
        project.workers.sort(key=lambda worker: worker not in leaders)  # `wait_until` watches over the last.
        leaders[-1].send_signal(signal.SIGKILL)
        leaders[-1].wait()
        project.wait_until(lambda: holder() not in (None, *leaders))
    (project.folder / "end").touch()
    leaders.append(holder())
    assert leaders[-1].wait(60) == 0
    output = read_json_lines(project.folder / "out")
    assert [line[:2] for line in output] == [[number, number // 7] for number in range(RECORDS)]
    assert list(dict.fromkeys(line[2] for line in output)) == [leader.pid for leader in leaders]
