"""Who races, and on how many events: about five seconds of work for each, and so five checkpoints."""

from dataclasses import dataclass

from benchmarks.nexmark.answers import QUERIES

WORKLOADS = ("etl", "keyed", "tumbling", "sliding", "session")
NEXMARK = tuple(QUERIES)


@dataclass(frozen=True)
class Contestant:
    title: str
    module: str
    events: dict[str, int]
    environment: str | None = None
    # The contestants that it is compared with, which then take their turns in the same round.
    baselines: tuple[str, ...] = ("flowlet",)
    # One JVM runs all of its jobs, and the cost of starting a job is taken off.
    jvm: bool = False
    kafka: bool = False
    nexmark_module: str | None = None
    # Its input is dealt into so many files. It then runs on two cores, and the cost of starting is taken off.
    files: int | None = None

    @property
    def discounts_start_up(self):
        return self.jvm or self.files is not None

    def module_for(self, job):
        return self.nexmark_module if job in NEXMARK else self.module


def thousands(jobs, *counts):
    return {job: 1000 * count for job, count in zip(jobs, counts, strict=True)}


OURS = thousands(WORKLOADS, 8000, 4000, 5000, 5000, 1500)
OURS_ON_NEXMARK = thousands(NEXMARK, 5000, 5000, 5000, 5000, 1000, 2000, 600, 1000, 2000, 2000)
BOTH_FORMS = ("flowlet", "typed")
FLINK_SQL = thousands(WORKLOADS, 5000, 1500, 4000, 4000, 1000)
FLINK_SQL |= thousands(NEXMARK, 3000, 3000, 3000, 3000, 600, 2000, 600, 2000, 3000, 2000)
CONTESTANTS = {
    "flowlet": Contestant(
        "flowlet",
        "flowlet_file",
        OURS | OURS_ON_NEXMARK,
        baselines=(),
        nexmark_module="flowlet_nexmark",
    ),
    "typed": Contestant(
        "flowlet, Structs", "flowlet_typed", OURS | OURS_ON_NEXMARK, baselines=(), nexmark_module="flowlet_typed"
    ),
    "plain": Contestant("plain loop", "plain_loop", OURS),
    "tenth": Contestant("flowlet, a tenth of the input", "flowlet_file", {job: n // 10 for job, n in OURS.items()}),
    "bytewax": Contestant(
        "Bytewax", "bytewax_file", thousands(WORKLOADS, 5000, 400, 800, 500, 100), "bytewax", BOTH_FORMS
    ),
    "flink-sql": Contestant(
        "Flink SQL",
        "flink_sql",
        FLINK_SQL,
        "flink",
        BOTH_FORMS,
        jvm=True,
        nexmark_module="flink_sql",
    ),
    "pyflink": Contestant("PyFlink", "pyflink_file", thousands(WORKLOADS, 500, 150, 80, 50, 50), "flink", jvm=True),
    "workers": Contestant(
        "flowlet, two workers",
        "flowlet_workers",
        thousands(WORKLOADS, 8000, 8000, 8000, 8000, 3000)
        | thousands(NEXMARK, 5000, 5000, 5000, 5000, 2000, 3000, 2000, 3000, 3000, 3000),
        baselines=(),
        nexmark_module="flowlet_workers",
        files=8,
    ),
    **{
        f"flink-sql-{parallelism}": Contestant(
            f"Flink SQL, parallelism {parallelism}, against two workers",
            module,
            FLINK_SQL,
            "flink",
            baselines=("workers",),
            jvm=True,
            nexmark_module=module,
            files=files,
        )
        for parallelism, module, files in ((1, "flink_sql", None), (2, "flink_sql_two", 2))
    },
    "bytewax-2": Contestant(
        "Bytewax, two processes",
        "bytewax_two",
        thousands(WORKLOADS, 8000, 1000, 1000, 1000, 200),
        "bytewax",
        baselines=("workers",),
        files=2,
    ),
    "flowlet-kafka": Contestant(
        "flowlet (Kafka)",
        "flowlet_kafka",
        thousands(WORKLOADS, 2500, 1500, 2500, 2500, 1500),
        baselines=(),
        kafka=True,
    ),
    "quix": Contestant(
        "Quix Streams (Kafka)",
        "quix_kafka",
        thousands(WORKLOADS, 400, 150, 100, 50, 30),
        "quix",
        baselines=("flowlet-kafka",),
        kafka=True,
    ),
}
