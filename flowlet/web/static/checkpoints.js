// The history of a job's checkpoints.

import { chart } from "./chart.js";
import { get } from "./client.js";
import { h } from "./dom.js";
import { bytes, count, moment, seconds } from "./format.js";
import { card, empty, legend, meter, pill, table, tiles } from "./parts.js";

const LOCAL_TONES = { queue: "muted", align: "warn", encode: "other", write: "good" };

const columns = (job, tones) => ({
  ...(job.workers > 1 && { Worker: (attempt) => attempt.worker }),
  Checkpoint: (attempt) => attempt.id,
  Status: ({ status, failure, waits_for }) => [pill(status), " ", failure ?? (waits_for && `waits for ${waits_for}`)],
  Started: (attempt) => moment(attempt.started_ms),
  Cut: (attempt) => (attempt.barriers ? "by barriers" : "unaligned"),
  Duration: (attempt) => seconds(attempt.duration),
  Phases: (attempt) => phases(attempt, tones),
  "State written": (attempt) => bytes(attempt.state_bytes),
  "In-flight records": (attempt) => count(attempt.in_flight_records),
  "In-flight bytes": (attempt) => bytes(attempt.in_flight_bytes),
});

export async function checkpointsPage(job) {
  if (!job.checkpoints) return card("Checkpoints", null, empty("This job takes no checkpoints, so it recovers nothing"));
  const { checkpoints } = await get(`jobs/${job.id}/checkpoints`);
  const { completed, failed, last, resumed_from, store_bytes, problem, remote } = job.checkpoints;
  const tones = remote ? { ...LOCAL_TONES, upload: "accent" } : LOCAL_TONES;
  const done = checkpoints.filter((attempt) => attempt.status === "completed").reverse();
  const column = (name) => done.map((attempt) => attempt[name]);
  const history = table("History", checkpoints, columns(job, tones), ["Worker", "Checkpoint", "Status"]);
  return [
    problem && h("p.card.finding.bad", problem),
    tiles(
      ["Completed", count(completed), `${count(failed)} failed`],
      ["Last duration", seconds(last?.duration), last && `checkpoint ${last.id}`],
      ["Last in flight", bytes(last?.in_flight_bytes), last && `${count(last.in_flight_records)} records`],
      ["Store", bytes(store_bytes), "on disk"],
      ["Resumed from", count(resumed_from), resumed_from == null ? "no checkpoint" : "this checkpoint"],
    ),
    remote && remoteCard(remote),
    h(
      "div.cards",
      chart("Duration", column("started_ms"), { last: column("duration") }, seconds),
      chart("Bytes written", column("started_ms"), { state: column("state_bytes"), "in flight": column("in_flight_bytes") }, bytes, { tones: ["other", "warn"] }),
    ),
    card("History", legend(tones), checkpoints.length ? history : empty("No checkpoint yet")),
  ];
}

function remoteCard(remote) {
  const figures = tiles(
    ["Stored", bytes(remote.stored_bytes), remote.problem ? h("span.warn", "outdated objects stay") : "at the remote"],
    ["Uploaded", bytes(remote.uploaded_bytes), "since the start"],
    ["Backlog", bytes(remote.backlog_bytes), "waits for an upload"],
    ["Downloaded", bytes(remote.downloaded_bytes), "at the start"],
  );
  return card("Remote", h("code", remote.url), figures);
}

function phases(attempt, tones) {
  const times = Object.keys(tones).map((phase) => [phase, attempt.phases[phase]]);
  const label = times.map(([phase, time]) => `${phase} ${seconds(time)}`).join(", ");
  return meter(label, Object.fromEntries(times.map(([phase, time]) => [tones[phase], time / attempt.duration || 0])));
}
