// One step: its subtasks, its splits and its figures over time.

import { chart } from "./chart.js";
import { get } from "./client.js";
import { h } from "./dom.js";
import { FIGURE_COLUMNS, LOAD_TONES } from "./figures.js";
import { bytes, compact, count, eventTime, percent, plural, rate, seconds } from "./format.js";
import { card, legend, stepAddress, table, tiles } from "./parts.js";
import { charts, spanQuery } from "./view.js";

const SPLIT_COLUMNS = {
  Split: ({ split }) => split || h("span.muted", "(unnamed)"),
  Watermark: (split) => eventTime(split.watermark_ms),
  Backlog: (split) => count(split.backlog),
  Idle: (split) => (split.idle ? "yes" : "no"),
};

export async function stepPage(job, id) {
  const path = `jobs/${job.id}/steps/${id}`;
  const [step, series] = await Promise.all([get(path), get(`${path}/series${spanQuery()}`)]);
  const { rates, outbox } = step;
  const over = (title, lines, format, options) => chart(title, series.time_ms, lines, format, options);
  const seen = (...columns) => columns.some((column) => column?.some(Boolean));
  const place = { Subtask: (row) => row.index, ...(job.workers > 1 && { Worker: (row) => row.worker }) };
  const subtasks = table("Subtasks", step.subtasks, { ...place, ...FIGURE_COLUMNS }, Object.keys(place));
  return [
    h("div.heading", h("h2.large", step.name), h("span.pill.muted", step.kind), neighbours(job, step)),
    step.problem && h("p.card.finding.bad", step.problem),
    tiles(
      ["Records in", rate(rates?.records_in), `${compact(step.records_in)} in all`],
      ["Records out", rate(rates?.records_out), `${compact(step.records_out)} in all`],
      ["Busy", percent(rates?.busy), `${plural(step.calls, "call")} under way`],
      ["Backpressured", percent(rates?.backpressured), `idle ${percent(rates?.idle)}`],
      ["Longest hold", seconds(step.longest_hold_seconds), "of the event loop"],
      outbox
        ? ["Outbox", bytes(outbox.bytes), `of ${bytes(outbox.limit_bytes)}`]
        : ["State in memory", bytes(step.state_bytes), `about ${plural(step.state_keys, "key")}`],
    ),
    card("Subtasks", legend(LOAD_TONES), subtasks),
    charts(
      over("Records", { in: series.records_in, out: series.records_out }, rate),
      over("Load", { busy: series.busy, backpressured: series.backpressured }, percent, { top: 1, tones: ["accent", "bad"] }),
      step.capacity > 0 && over("Queue", { fullest: series.fill }, percent, { top: 1 }),
      seen(series.watermark_lag_seconds) && over("Watermark", { lag: series.watermark_lag_seconds }, seconds, { tones: ["other"] }),
      seen(series.state_bytes) && over("State", { "in memory": series.state_bytes }, bytes, { tones: ["other"] }),
      seen(series.backlog) && over("Backlog", { left: series.backlog }, compact),
      seen(series.late, series.failed) && over("Late and failed", { late: series.late, failed: series.failed }, rate, { tones: ["warn", "bad"] }),
    ),
    step.splits.length > 0 && card("Splits", null, table("Splits", step.splits, SPLIT_COLUMNS, ["Split"])),
  ];
}

function neighbours(job, step) {
  const along = (word, near, far) => {
    const others = job.steps.filter((other) => job.edges.some((edge) => edge[near] === step.id && edge[far] === other.id));
    const links = others.map((other, index) => [index ? ", " : " ", h("a", { href: stepAddress(job, other) }, other.name)]);
    return others.length > 0 && h("span.muted", word, links);
  };
  return [along("from", "to", "from"), along("to", "from", "to")];
}
