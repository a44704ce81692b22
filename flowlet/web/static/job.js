// The frame of a job's pages, and its overview.

import { chart } from "./chart.js";
import { checkpointsPage } from "./checkpoints.js";
import { get } from "./client.js";
import { configPage } from "./config.js";
import { h } from "./dom.js";
import { errorsPage, timelinePage } from "./events.js";
import { FIGURE_COLUMNS, jobTiles, LOAD_TONES, progress } from "./figures.js";
import { compact, count, percent, rate, seconds } from "./format.js";
import { graph } from "./graph.js";
import { heading } from "./jobs.js";
import { card, findings, legend, stepAddress, stepLink, tab, table } from "./parts.js";
import { address, charts, spanQuery } from "./view.js";
import { stepPage } from "./step.js";
import { workersPage } from "./workers.js";

const TABS = new Map([
  ["", ["Overview", overview]],
  ["workers", ["Workers", workersPage]],
  ["checkpoints", ["Checkpoints", checkpointsPage]],
  ["timeline", ["Timeline", timelinePage]],
  ["errors", ["Errors", errorsPage]],
  ["config", ["Configuration", configPage]],
]);

export async function jobPage(id, page = "", stepId) {
  const job = await get(`jobs/${id}`);
  const [, render] = TABS.get(page) ?? TABS.get("");
  const body = await (page === "steps" && stepId ? stepPage(job, stepId) : render(job));
  const errors = job.exceptions + job.dead_lettered + job.skipped;
  const badge = (path) => path === "errors" && errors > 0 && [" ", h("span.pill.bad", compact(errors))];
  const paths = [...TABS].filter(([path]) => path !== "workers" || job.workers > 1);
  const tabs = paths.map(([path, [label]]) => tab([label, badge(path)], address(`jobs/${job.id}/${path}`), path === page));
  const content = [
    heading(job, h("h1", job.name)),
    progress(job),
    findings(job, (name) => stepLink(job, name)),
    h("nav", { "aria-label": "Pages of the job" }, tabs),
    h("div.stack", { "data-key": `${id}/${page}/${stepId}` }, body),
  ];
  return { title: job.name, content };
}

async function overview(job) {
  const [series, { metrics }] = await Promise.all([
    get(`jobs/${job.id}/series${spanQuery()}`),
    get(`jobs/${job.id}/user-metrics`),
  ]);
  const columns = {
    Step: (step) => h("a", { href: stepAddress(job, step) }, step.name),
    Kind: (step) => h("span.muted", step.kind),
    ...FIGURE_COLUMNS,
  };
  return [
    jobTiles(job),
    graph(job),
    charts(
      chart("Records", series.time_ms, { in: series.records_in, out: series.delivered, ...(job.failed && { failed: series.failed }) }, rate, { tones: ["accent", "good", "bad"] }),
      chart("Backpressure", series.time_ms, { worst: series.backpressured }, percent, { top: 1, tones: ["bad"] }),
      chart("Watermark lag", series.time_ms, { greatest: series.watermark_lag_seconds }, seconds, { tones: ["other"] }),
    ),
    card("Steps", legend(LOAD_TONES), table("Steps", job.steps, columns, ["Step", "Kind"])),
    metrics.length > 0 && userMetrics(metrics),
  ];
}

function userMetrics(metrics) {
  const columns = {
    Metric: (metric) => h("span", { title: metric.help }, metric.name),
    Labels: ({ labels }) => Object.entries(labels).map((pair) => pair.join("=")).join(", "),
    Kind: (metric) => h("span.muted", metric.kind),
    Value: (metric) => (metric.count ? `mean ${count(metric.value / metric.count)} of ${count(metric.count)}` : count(metric.value)),
    Rate: (metric) => rate(metric.rate),
  };
  return card("Your metrics", null, table("Your metrics", metrics, columns, ["Metric", "Labels", "Kind"]));
}
