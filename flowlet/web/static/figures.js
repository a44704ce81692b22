// The figures that several pages show.

import { h } from "./dom.js";
import { bytes, compact, count, eventTime, percent, plural, rate, seconds } from "./format.js";
import { card, fillMeter, meter, stepLink, tiles } from "./parts.js";

export function jobTiles(job) {
  const { rates, checkpoints } = job;
  const flow = (name) => (rates ? [rate(rates[name]), `${compact(job[name])} in all`] : [compact(job[name]), "in all"]);
  const age = checkpoints?.last && seconds(Math.max(1, Math.round((job.time_ms - checkpoints.last_completed_ms) / 1000)));
  const note = !checkpoints ? "none are taken" : age ? `${age} ago, ${count(checkpoints.failed)} failed` : "none yet";
  return tiles(
    ["Records in", ...flow("records_in")],
    ["Records out", ...flow("delivered")],
    ["Failed", h(job.failed ? "span.bad" : "span", compact(job.failed)), rates?.failed ? `in all, ${rate(rates.failed)} now` : "in all"],
    ["Backpressure", percent(rates?.backpressured), "in the worst subtask"],
    ["Watermark lag", seconds(rates && job.watermark_lag_seconds), `${compact(job.late)} late records`],
    ["Last checkpoint", seconds(checkpoints?.last?.duration), note],
    ["State in memory", bytes(job.state_bytes), checkpoints ? `${bytes(checkpoints.store_bytes)} on disk` : "not stored"],
  );
}

// What the job is waiting for, if anything.
export const progress = (job) => download(job) ?? emptying(job);

// By job, the start of its stop or savepoint and the most records that have been seen in flight since.
const peaks = new Map();

function emptying(job) {
  if (!job.progress) return null;
  const { action, started_ms, seconds_left, in_flight_records: left, waits_for } = job.progress;
  const [since, seen] = peaks.get(job.id) ?? [];
  const peak = Math.max(left, since === started_ms ? seen : 1);
  peaks.set(job.id, [started_ms, peak]);
  const whole = (value) => seconds(Math.max(1, Math.round(value)));
  const story = left
    ? [`${plural(left, "record")} still on the way. It waits for `, h("b", stepLink(job, waits_for)), "."]
    : `The queues are empty. It is ${action === "stop" ? "storing and publishing what is left" : "writing the savepoint"}.`;
  return card(
    action === "stop" ? "Stopping" : "Taking a savepoint",
    h("span.muted", `for ${whole((job.time_ms - started_ms) / 1000)}`, seconds_left > 0 && `, and it times out in ${whole(seconds_left)}`),
    h("div.stack", h("p", story), meter(`${percent(1 - left / peak)} emptied`, { accent: 1 - left / peak })),
  );
}

function download({ status, checkpoints }) {
  const remote = checkpoints?.remote;
  if (status !== "starting" || !remote?.download_bytes) return null;
  const share = remote.downloaded_bytes / remote.download_bytes;
  const story = `${bytes(remote.downloaded_bytes)} of ${bytes(remote.download_bytes)} from `;
  return card("Download", h("span.muted", story, h("code", remote.url)), meter(`${percent(share)} downloaded`, { accent: share }));
}

function load({ rates }) {
  if (!rates) return percent(null);
  const label = `busy ${percent(rates.busy)}, backpressured ${percent(rates.backpressured)}`;
  const bar = meter(label, { accent: rates.busy, bad: rates.backpressured });
  return h("span.gauge", bar, h("span", percent(rates.busy + rates.backpressured)));
}

const trouble = (number) => h(number ? "span.warn" : "span.muted", count(number));

// For a table of steps or of subtasks.
export const FIGURE_COLUMNS = {
  "In/s": ({ rates }) => compact(rates?.records_in),
  "Out/s": ({ rates }) => compact(rates?.records_out),
  In: (row) => count(row.records_in),
  Out: (row) => count(row.records_out),
  Load: load,
  Queue: ({ capacity, fill }) => (capacity ? h("span.gauge", fillMeter(fill), h("span", percent(fill))) : percent(null)),
  Watermark: (row) => eventTime(row.watermark_ms),
  Late: (row) => trouble(row.late),
  Failed: (row) => trouble(row.failed),
  State: (row) => bytes(row.state_bytes || null),
};

export const LOAD_TONES = { busy: "accent", backpressured: "bad" };
