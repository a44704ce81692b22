// What pages are made of.

import { h } from "./dom.js";
import { percent } from "./format.js";
import { address } from "./view.js";

export const ENDS = ["failed", "stopped", "finished"];

const STATUS_TONES = {
  running: "good", completed: "good", finished: "accent", starting: "accent", under_way: "accent",
  unhealthy: "warn", restarting: "warn", stopping: "warn", failed: "bad", killed: "bad",
};

export const empty = (text) => h("p.empty", text);
export const pill = (status, label = status.replace("_", " ")) => h(`span.pill.${STATUS_TONES[status] ?? "muted"}`, label);
export const tab = (label, href, current) => h("a", { href, "aria-current": current && "page" }, label);
export const legend = (tones) => h("ul.legend", Object.entries(tones).map(([label, tone]) => h(`li.${tone}`, label)));
export const stepAddress = (job, step) => address(`jobs/${job.id}/steps/${step.id}`);

// The name of a step as a link, if the job has such a step.
export function stepLink(job, name) {
  const step = job.steps?.find((step) => step.name === name);
  return step ? h("a", { href: stepAddress(job, step) }, name) : name;
}

export function card(title, aside, ...content) {
  return h("section.card", { "data-key": title }, h("header", h("h2", title), aside), content);
}

// Each is [label, figure, note].
export function tiles(...all) {
  const tile = ([label, figure, note]) => h("div.card", h("dt", label), h("dd", figure, h("small", note)));
  return h("dl.tiles", all.filter(Boolean).map(tile));
}

export function facts(pairs) {
  return h("dl.facts", pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

// `columns` maps each heading to the cell of a row. Those in `left` hold text, and the others figures.
export function table(label, rows, columns, left = []) {
  const cell = (tag, heading, content) => h(left.includes(heading) ? `${tag}.left` : tag, content);
  const head = h("tr", Object.keys(columns).map((heading) => cell("th", heading, heading)));
  const line = (row) => h("tr", Object.entries(columns).map(([heading, of]) => cell("td", heading, of(row))));
  const scrolling = { tabindex: 0, role: "region", "aria-label": label };
  return h("div.scroll", scrolling, h("table", h("thead", head), h("tbody", rows.map(line))));
}

// `shares` maps each tone to its part of the bar, from 0 to 1.
export function meter(label, shares) {
  const part = ([tone, share]) => h(`i.${tone}`, { style: { width: percent(Math.min(share, 1)) } });
  return h("span.meter", { role: "img", "aria-label": label, title: label }, Object.entries(shares).map(part));
}

// A queue that holds its sender back hovers below 100%, since its receiver takes a batch at a time.
export const isFull = (fill) => fill >= 0.75;
export const fillMeter = (fill) => meter(`${percent(fill)} full`, { [isFull(fill) ? "bad" : "accent"]: fill });

// `link` makes the lead-in from the name of the step, which is empty if no step is to blame.
export function findings(job, link) {
  const tone = ["failed", "restarting"].includes(job.status) ? "bad" : "warn";
  return job.findings.map(({ step, problem, evidence, advice }) =>
    h(
      `article.card.finding.${tone}`,
      h("h2", link(step) && [link(step), " · "], problem),
      h("dl", h("dt", "Evidence"), h("dd", evidence), h("dt", "Advice"), h("dd", advice)),
    ),
  );
}
