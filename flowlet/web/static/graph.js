// The live graph: a box for each task, with a row for each of the steps that are fused in it. Sizes are in em.

import { h, svg } from "./dom.js";
import { eventTime, percent, rate, seconds } from "./format.js";
import { layOut, middle } from "./layout.js";
import { card, fillMeter, isFull, legend, stepAddress } from "./parts.js";

const WIDTH = 14.5;
const BETWEEN = 4.4;
const GAP = 1.3;
const HEADER = 2.1;
const ROW = 3;
const FOOTER = 3.4;

const em = (size) => `${size}em`;
const left = (node) => node.column * (WIDTH + BETWEEN);
const rowMiddle = (task, id) => task.y + HEADER + ROW * (task.steps.findIndex((step) => step.id === id) + 0.5);

export function graph(job) {
  const tasks = [...Map.groupBy(job.steps, (step) => step.task).values()].map((steps) => ({
    steps,
    height: HEADER + ROW * steps.length + FOOTER,
  }));
  const taskOf = new Map(tasks.flatMap((task) => task.steps.map((step) => [step.id, task])));
  const edges = job.edges
    .filter((edge) => !edge.chained)
    .map((edge) => ({ ...edge, sender: edge.from, from: taskOf.get(edge.from), to: taskOf.get(edge.to) }));
  const { columns, height } = layOut(tasks, edges, GAP);
  const width = columns * (WIDTH + BETWEEN) - BETWEEN;
  const canvas = h(
    "div.canvas",
    { style: { "--width": width, width: em(width), height: em(height) } },
    svg("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": "true" }, edges.map(arrow)),
    tasks.map((task) => box(job, task)),
  );
  const tones = legend({ "keeping up": "good", "at its limit": "warn", backpressured: "bad" });
  const wide = job.edges.some((edge) => edge.exchange) && h("small.muted", "Thick arrows lead from worker to worker");
  return card("Graph", [wide, tones], h("div.graph", { tabindex: 0, role: "region", "aria-label": "Graph" }, canvas));
}

function condition({ steps }) {
  if (!steps[0].rates) return ["muted", "not running"];
  if (steps.some((step) => step.problem)) return ["bad", "in trouble"];
  const busy = Math.min(1, steps.reduce((sum, step) => sum + step.rates.busy, 0));
  const { backpressured } = steps[0].rates;
  if (backpressured >= 0.1 && backpressured >= busy / 2) return ["bad", `backpressured ${percent(backpressured)}`];
  return [busy >= 0.8 ? "warn" : "good", `busy ${percent(busy)}`];
}

// The distinct values of one field among a step's inputs.
function inputs(job, step, field) {
  return [...new Set(job.edges.filter((edge) => edge.to === step.id && edge[field]).map((edge) => edge[field]))];
}

function watermark(step) {
  const lag = step?.rates && step.watermark_lag_seconds;
  const words = lag == null ? seconds(null) : `${seconds(Math.abs(lag))} ${lag < 0 ? "ahead" : "ago"}`;
  return h("small.wide", { title: eventTime(step?.watermark_ms) }, words);
}

function box(job, task) {
  const [head] = task.steps;
  const [tone, words] = condition(task);
  const routings = inputs(job, head, "routing").filter((routing) => routing !== "forward");
  const subtasks = head.parallelism * head.workers;
  const spread = subtasks > 1 ? `×${subtasks} ${routings.join(", ").replace("key", "by key")}` : job.workers > 1 ? "in worker 0" : "";
  const ports = (step) => step.kind !== "dead_letters" && inputs(job, step, "port").map((port) => ` ← ${port}`);
  const row = (step) =>
    h(
      "a",
      { href: stepAddress(job, step), title: step.name, style: { height: em(ROW) } },
      h("span", h("b", step.name), h("small.muted", step.kind, ports(step))),
      h("b", rate(step.rates?.[step.kind === "source" ? "records_out" : "records_in"])),
    );
  return h(
    `div.task.${tone}`,
    { style: { left: em(left(task)), top: em(task.y), width: em(WIDTH), height: em(task.height) } },
    h("header", { style: { height: em(HEADER) } }, h("small", words), h("small", { title: spread }, spread)),
    task.steps.map(row),
    h(
      "footer",
      [h("small.muted", "queue"), fillMeter(head.fill), h("small", percent(head.fill))],
      h("small.muted", "watermark"),
      watermark(task.steps.findLast((step) => step.watermark_ms != null)),
    ),
  );
}

function arrow({ from, to, sender, lanes, exchange }) {
  const [head] = to.steps;
  const end = [left(to), rowMiddle(to, head.id)];
  let [x, y] = [left(from) + WIDTH, rowMiddle(from, sender)];
  let path = `M${x},${y}`;
  const bendTo = (nextX, nextY) => `C${(x + nextX) / 2},${y} ${(x + nextX) / 2},${nextY} ${nextX},${nextY}`;
  for (const lane of lanes) {
    path += `${bendTo(left(lane), middle(lane))}h${WIDTH}`;
    [x, y] = [left(lane) + WIDTH, middle(lane)];
  }
  const flowing = head.rates?.records_in > 0;
  return svg(
    head.rates && isFull(head.fill) ? "g.bad" : flowing ? "g.accent" : "g.muted",
    svg(`path.edge${flowing ? ".flowing" : ""}${exchange ? ".exchange" : ""}`, { d: path + bendTo(end[0] - 0.55, end[1]) }),
    svg("path.arrow", { d: `M${end}l-0.65,-0.36v0.72z` }),
  );
}
