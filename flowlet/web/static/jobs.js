// The list of jobs.

import { buttons, obstacles } from "./actions.js";
import { get } from "./client.js";
import { h } from "./dom.js";
import { jobTiles, progress } from "./figures.js";
import { moment, plural, seconds, sentence } from "./format.js";
import { empty, ENDS, findings, pill } from "./parts.js";
import { address } from "./view.js";

const GROUPS = {
  Running: ["starting", "running", "unhealthy", "restarting", "stopping"],
  Ended: ENDS,
  "Not started": ["created"],
};

export async function jobsPage() {
  const { jobs, read_only } = await get("jobs");
  // Someone who opens the dashboard of a single job has come to see that job.
  if (jobs.length === 1 && !location.hash) location.replace(`#/jobs/${jobs[0].id}`);
  const link = (job, text) => h("a", { href: address(`jobs/${job.id}`) }, text);
  const entry = (job) =>
    h(
      "article.card.stack.job",
      { "data-key": job.id },
      heading(job, h("h3", link(job, job.name))),
      progress(job),
      job.status !== "created" && jobTiles(job),
    );
  const group = ([title, statuses]) => {
    const members = jobs.filter((job) => statuses.includes(job.status));
    return members.length > 0 && h("section.stack", { "data-key": title }, h("h2", title), members.map(entry));
  };
  const content = [
    h("div.heading", h("h1", "Jobs"), read_only && h("span.pill.muted", "read-only")),
    jobs.map((job) => findings(job, (step) => link(job, step ? `${job.name} / ${step}` : job.name))),
    jobs.length ? Object.entries(GROUPS).map(group) : empty("This dashboard was given no jobs"),
  ];
  return { title: "Jobs", content };
}

export function heading(job, title) {
  const ended = ENDS.includes(job.status);
  const time = ended ? `at ${moment(job.status_since_ms)}, after` : "up";
  const story = `${time} ${seconds(job.uptime_seconds)} · ${job.workers > 1 ? `${job.workers} workers · ` : ""}${plural(job.restarts, "restart")}`;
  const line = h("div.heading", title, pill(job.status), job.status !== "created" && h("span.muted", story), buttons(job));
  return h("header.job", line, obstacles(job), job.timed_out && h("p.warn", h("b", "The stop timed out. "), sentence(job.status_reason)));
}
