// The live graph: a box for each task, with a row for each of the steps that are fused in it. Sizes are in em.

import { h, svg } from "./dom.js";
import { eventTime, percent, rate, seconds } from "./format.js";
import { layOut, middle } from "./layout.js";
import { card, fillMeter, legend, stepAddress } from "./parts.js";

const WIDTH = 13.5;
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
    tasks.map((task) => [label(task, edges), box(job, task)]),
  );
  const tones = legend({ "keeping up": "good", busy: "warn", backpressured: "bad" });
  return card("Graph", tones, h("div.graph", { tabindex: 0, role: "region", "aria-label": "Graph" }, canvas));
}

function condition({ steps }) {
  if (!steps[0].rates) return ["muted", "not running"];
  if (steps.some((step) => step.problem)) return ["bad", "in trouble"];
  const busy = Math.min(1, steps.reduce((sum, step) => sum + step.rates.busy, 0));
  const { backpressured } = steps[0].rates;
  if (backpressured >= 0.1 && backpressured >= busy / 2) return ["bad", `backpressured ${percent(backpressured)}`];
  return [busy >= 0.8 ? "warn" : "good", `busy ${percent(busy)}`];
}

function box(job, task) {
  const [head] = task.steps;
  const [tone, words] = condition(task);
  const watermarked = task.steps.findLast((step) => step.watermark_ms != null);
  const lag = head.rates && watermarked?.watermark_lag_seconds;
  const row = (step) =>
    h(
      "a",
      { href: stepAddress(job, step), title: step.name, style: { height: em(ROW) } },
      h("span", h("b", step.name), h("small.muted", step.kind)),
      h("b", rate(step.rates?.[step.kind === "source" ? "records_out" : "records_in"])),
    );
  return h(
    `div.task.${tone}`,
    { style: { left: em(left(task)), top: em(task.y), width: em(WIDTH), height: em(task.height) } },
    h("header", { style: { height: em(HEADER) } }, h("small", words), head.parallelism > 1 && h("small", `×${head.parallelism}`)),
    task.steps.map(row),
    h(
      "footer",
      [h("small.muted", "queue"), fillMeter(head.fill), h("small", percent(head.fill))],
      h("small.muted", "watermark"),
      h("small.wide", { title: eventTime(watermarked?.watermark_ms) }, lag == null ? seconds(null) : `${seconds(Math.abs(lag))} ${lag < 0 ? "ahead" : "ago"}`),
    ),
  );
}

function arrow({ from, to, sender, lanes }) {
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
    head.rates && head.fill >= 0.9 ? "g.bad" : flowing ? "g.accent" : "g.muted",
    svg(flowing ? "path.edge.flowing" : "path.edge", { d: path + bendTo(end[0] - 0.55, end[1]) }),
    svg("path.arrow", { d: `M${end}l-0.65,-0.36v0.72z` }),
  );
}

// Names what is not plain about a task's inputs: a side output or a routing.
function label(task, edges) {
  const inputs = edges.filter((edge) => edge.to === task);
  const words = inputs.map(({ port, routing }) => port ?? (routing === "key" ? "by key" : routing));
  const text = [...new Set(words)].filter((word) => word !== "forward").join(", ");
  const style = { left: em(left(task)), top: em(rowMiddle(task, task.steps[0].id) - 0.3) };
  return text && h("div.edge-label", { style }, h("small", { title: text }, text));
}
