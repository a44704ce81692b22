"""The chart: a panel of bars for each workload. It has its own background, so it reads the same on any page."""

from html import escape

from benchmarks.race.contestants import CONTESTANTS, WORKLOADS

ORDER = ("plain", "flowlet", "typed", "flink-sql", "bytewax", "pyflink", "flowlet-kafka", "quix")
MARGIN, NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR, TOP, ROW = 20, 154, 144, 84, 92, 26
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.page { fill: #fff; stroke: #d1d9e0 } line { stroke: #d1d9e0 } .note { fill: #59636e } .strong { font-weight: 600 }
.ours { fill: #0969da } .peer { fill: #8c959f } .limit { fill: none; stroke: #8c959f }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .page { fill: #0d1117; stroke: #3d444d } line { stroke: #3d444d } .note { fill: #9198a1 }
  .ours { fill: #4493f8 }
}
"""
TITLE = "Thousands of events per CPU second"
NOTE = "One worker, with a checkpoint every second (the plain loop has none). Each workload has its own scale."


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" class="{style}">{escape(words)}</text>'


def panel(results, job, x, heights):
    speeds = {name: results.median_speed(name, job) for name in heights if not results.failure(name, job)}
    fastest = max(filter(None, speeds.values()), default=1)
    yield text(x, TOP - 10, job, "strong")
    yield f'<line x1="{x}" x2="{x}" y1="{TOP - 2}" y2="{max(heights.values()) + 22}"/>'
    for name, y in heights.items():
        if not speeds.get(name):
            yield text(x + 5, y + 15, "not run" if name in speeds else "failed", "note")
            continue
        ours, width = not CONTESTANTS[name].baselines, max(1, LONGEST_BAR * speeds[name] / fastest)
        style = "ours" if ours else "limit" if name == "plain" else "peer"
        yield f'<rect x="{x}" y="{y + 2}" width="{width:.1f}" height="16" class="{style}"/>'
        yield text(x + width + 5, y + 15, f"{speeds[name] / 1000:,.0f}", "strong" if ours else "")


def draw(results):
    names = [name for name in ORDER if any(results.latest("timing", name, job) for job in WORKLOADS)]
    if not names:
        raise SystemExit("no workload has been timed: run `PARTS=workloads make race` first")
    # Those that read Kafka stand apart from those that read a file.
    heights = {name: TOP + ROW * place + 12 * CONTESTANTS[name].kafka for place, name in enumerate(names)}
    width, height = MARGIN + NAMES_WIDTH + PANEL_WIDTH * len(WORKLOADS), max(heights.values()) + ROW + MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{TITLE}</title><style>{STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6" class="page"/>',
        text(MARGIN, 30, TITLE, "strong"),
        text(MARGIN, 49, NOTE, "note"),
    ]
    for name, y in heights.items():
        parts.append(text(MARGIN, y + 15, CONTESTANTS[name].title, "" if CONTESTANTS[name].baselines else "strong"))
    for place, job in enumerate(WORKLOADS):
        parts += panel(results, job, MARGIN + NAMES_WIDTH + PANEL_WIDTH * place, heights)
    return "\n".join([*parts, "</svg>\n"])
