"""The tables of a race, and flowlet's targets."""

from statistics import median

from benchmarks.harness import show, verdict
from benchmarks.race.contestants import CONTESTANTS, NEXMARK, WORKLOADS

LEAST_RATIOS = {
    ("flowlet", "plain"): dict(zip(WORKLOADS, (0.85, 0.55, 0.7, 0.65, 0.65))),
    ("flowlet", "bytewax"): dict(zip(WORKLOADS, (1.2, 10, 5, 8, 15))),
    ("flowlet", "flink-sql"): dict(zip(WORKLOADS, (1.5, 1.5, 1.5, 1.5, 1))),
    ("typed", "flink-sql"): dict.fromkeys(WORKLOADS, 1.5) | dict.fromkeys(NEXMARK, 1),
}
MOST_MB = 150
MOST_SECONDS_TO_OUTPUT = 0.3
MOST_TIME_FOR_TEN_TIMES = 11
COLUMNS = ("job", "contestant", "speed", "ratio (range)", "by wall", "target")
DETAILS = ("peak MB", "events", "checkpoints", "rows")


def figure(number):
    return f"{number:.2f}" if number < 10 else f"{number:.1f}"


def comparison(results, name, job, baseline):
    if not (ratios := results.ratios(name, job, baseline=baseline)):
        return "", "", ""
    ratio, target = median(ratios), LEAST_RATIOS.get((baseline, name), {}).get(job)
    return (
        figure(ratio) + (f" ({figure(min(ratios))}-{figure(max(ratios))})" if len(ratios) > 1 else ""),
        figure(median(results.ratios(name, job, "wall_seconds", baseline))),
        f"{target}: {verdict(ratio >= target)}" if target else "",
    )


def row(results, name, job, baseline):
    title, timings = CONTESTANTS[name].title + ", against Structs" * (baseline == "typed"), results.timings(name, job)
    rows = "FAILED" if results.failure(name, job) else "right" if results.latest("check", name, job) else "unchecked"
    if not timings:
        return (job, title, *[""] * 7, rows) if rows != "unchecked" else None
    return (
        job,
        title,
        f"{results.median_speed(name, job) / 1000:,.0f}",
        *comparison(results, name, job, baseline),
        f"{max(timing['peak_mb'] for timing in timings):.0f}",
        f"{timings[0]['events']:,}",
        min(timing["checkpoints"] for timing in timings),
        rows,
    )


def other_targets(results):
    for job in WORKLOADS:
        if timings := results.timings("flowlet", job):
            peak_mb = max(timing["peak_mb"] for timing in timings)
            yield f"{job}: peak memory", f"{peak_mb:.0f} MB", f"under {MOST_MB}: {verdict(peak_mb < MOST_MB)}"
    for job in WORKLOADS:
        if results.ratios("tenth", job):
            cpu, wall = (10 / median(results.ratios("tenth", job, each)) for each in ("cpu_seconds", "wall_seconds"))
            target = f"{MOST_TIME_FOR_TEN_TIMES}: {verdict(max(cpu, wall) <= MOST_TIME_FOR_TEN_TIMES)}"
            yield f"{job}: ten times the events", f"{cpu:.1f} times the CPU, {wall:.1f} times the time", target
    if starts := results.latest("start", "flowlet", None):
        seconds = median(start["wall_seconds"] for start in starts)
        target = f"{MOST_SECONDS_TO_OUTPUT}: {verdict(seconds <= MOST_SECONDS_TO_OUTPUT)}"
        yield "from starting `flowlet run` to its first output", f"{seconds:.2f} s", target


def show_tables(results):
    print(*{record["machine"]: None for record in results.records} or ["Nothing has been measured yet."], sep="\n")
    for title, jobs in (("Workloads", WORKLOADS), ("Nexmark", NEXMARK)):
        pairs = [(name, baseline) for name, each in CONTESTANTS.items() for baseline in each.baselines or [None]]
        found = (row(results, name, job, baseline) for job in jobs for name, baseline in pairs if name != "tenth")
        if rows := list(filter(None, found)):
            show(
                f"{title}: speeds in thousands of events per CPU second; ratios are flowlet's speed to theirs",
                (*COLUMNS, *DETAILS),
                rows,
            )
    if targets := list(other_targets(results)):
        show("flowlet's other targets", ("what", "measured", "target"), targets)
    for job in (*WORKLOADS, *NEXMARK):
        for name, contestant in CONTESTANTS.items():
            if failure := results.failure(name, job):
                print(f"{contestant.title} FAILED {job}: {failure}")
