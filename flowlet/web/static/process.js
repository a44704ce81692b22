// The resources of the process that the jobs run in.

import { chart } from "./chart.js";
import { get } from "./client.js";
import { h } from "./dom.js";
import { bytes, count, percent, plural, seconds } from "./format.js";
import { empty, tiles } from "./parts.js";
import { charts, spanQuery } from "./view.js";

export async function processPage() {
  const { series, pid, python, flowlet, threads, tasks } = await get(`process${spanQuery()}`);
  const times = series.time_ms;
  const content = [
    h("div.heading", h("h1", "Process"), h("span.muted", `pid ${pid} · Python ${python} · flowlet ${flowlet}`)),
    tiles(
      ["CPU", percent(series.cpu?.at(-1)), "of one core"],
      ["Memory", bytes(series.memory_bytes?.at(-1)), "resident"],
      ["Event loop lag", seconds(series.loop_lag_seconds?.at(-1)), "how late a timer runs"],
      ["Garbage collection", seconds(series.gc_pause_seconds?.at(-1)), "the longest recent pause"],
      ["Tasks", count(tasks), `and ${plural(threads, "thread")}`],
    ),
    times.length
      ? charts(
          chart("CPU", times, { used: series.cpu }, percent),
          chart("Memory", times, { resident: series.memory_bytes }, bytes, { tones: ["other"] }),
          chart("Pauses", times, { "loop lag": series.loop_lag_seconds, collection: series.gc_pause_seconds }, seconds, { tones: ["accent", "warn"] }),
        )
      : empty("The process is measured while a job runs"),
  ];
  return { title: "Process", content };
}
