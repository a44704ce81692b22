// The live graph: a box for each task, with a row for each of the steps that are fused in it. Sizes are in em.
// On a phone, graph.css puts the boxes below each other, and each names its inputs in place of the arrows.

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
// Below this share, failures are only counted.
const FAILING = 0.01;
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
  const bottleneck = tasks.findLast((task) => task.steps[0].rates && (isFull(task.steps[0].fill) || condition(task)[0] === "warn"));
  const canvas = h(
    "div.canvas",
    { style: { "--width": width, "--height": height } },
    svg("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": "true" }, edges.map(arrow)),
    tasks.map((task) => box(job, task, edges, task === bottleneck)),
  );
  const tones = legend({ "keeping up": "good", "at its limit": "warn", "backpressured or failing": "bad" });
  const wide = job.edges.some((edge) => edge.exchange) && h("small.muted.arrows", "Thick arrows lead from worker to worker");
  return card("Graph", [wide, tones], h("div.graph", { tabindex: 0, role: "region", "aria-label": "Graph" }, canvas));
}

let revealed = null;

// A graph that is too wide scrolls, and is moved to a new bottleneck once.
export function revealBottleneck() {
  const box = document.querySelector(".task[data-bottleneck]");
  if (!box || box === revealed) return;
  revealed = box;
  const frame = box.closest(".graph");
  frame.scrollLeft = box.offsetLeft - (frame.clientWidth - box.offsetWidth) / 2;
}

function failing({ kind, rates }) {
  if (!rates?.failed) return 0;
  const share = rates.failed / Math.max(rates.failed, kind === "source" ? rates.records_out + rates.failed : rates.records_in);
  return share >= FAILING ? share : 0;
}

function condition({ steps }) {
  if (!steps[0].rates) return ["muted", "not running"];
  if (steps.some((step) => step.problem)) return ["bad", "in trouble"];
  const busy = Math.min(1, steps.reduce((sum, step) => sum + step.rates.busy, 0));
  const { backpressured } = steps[0].rates;
  if (backpressured >= 0.1 && backpressured >= busy / 2) return ["bad", `backpressured ${percent(backpressured)}`];
  if (steps.some(failing)) return ["bad", "records fail"];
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

function box(job, task, edges, isBottleneck) {
  const [head] = task.steps;
  const [tone, words] = condition(task);
  const routings = inputs(job, head, "routing").filter((routing) => routing !== "forward");
  const subtasks = head.parallelism * head.workers;
  const spread = subtasks > 1 ? `×${subtasks} ${routings.join(", ").replace("key", "by key")}` : job.workers > 1 ? "in worker 0" : "";
  const senders = new Set(edges.filter((edge) => edge.to === task).map((edge) => edge.from.steps.find((step) => step.id === edge.sender).name));
  const ports = (step) => step.kind !== "dead_letters" && inputs(job, step, "port").map((port) => ` ← ${port}`);
  const row = (step) =>
    h(
      "a",
      { href: stepAddress(job, step), title: step.name, style: { height: em(ROW) } },
      h("span", h("b", step.name), h("small.muted", step.kind, ports(step), failing(step) > 0 && h("span.bad", ` · ${percent(failing(step))} fail`))),
      h("b", rate(step.rates?.[step.kind === "source" ? "records_out" : "records_in"])),
    );
  return h(
    `div.task.${tone}`,
    { "data-bottleneck": isBottleneck, style: { "--x": em(left(task)), "--y": em(task.y), "--w": em(WIDTH), "--h": em(task.height) } },
    h("header", { style: { height: em(HEADER) } }, h("small", words), h("small", { title: spread }, spread)),
    senders.size > 0 && h("small.muted.senders", `from ${[...senders].join(", ")}`),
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
