// What has happened to a job: changes of its status, savepoints, exceptions and dead letters.

import { get } from "./client.js";
import { h } from "./dom.js";
import { count, moment, seconds, sentence } from "./format.js";
import { card, empty, ENDS, pill } from "./parts.js";

const inWorker = (worker) => worker != null && h("b", `worker ${worker} `);
const note = (text) => h("span.muted", text);

export async function timelinePage(job) {
  const { events, savepoints } = await get(`jobs/${job.id}/timeline`);
  const change = ({ time_ms, status, reason, worker, timed_out, killed }, index) => {
    if (ENDS.includes(status)) {
      return [time_ms, pill(killed ? "killed" : status), inWorker(worker), timed_out && h("b.warn", "The stop timed out. "), reason && sentence(reason)];
    }
    const next = events.slice(0, index).findLast((event) => event.worker === worker || event.worker === null || ENDS.includes(event.status));
    // Nobody knows when a kill came.
    const lasted = !next?.killed && `for ${seconds(((next?.time_ms ?? job.time_ms) - time_ms) / 1000)}`;
    return [time_ms, pill(status), inWorker(worker), note([lasted, reason && "because "].filter(Boolean).join(", ")), reason];
  };
  const savepoint = ({ time_ms, status, path, duration, reason }) => {
    const outcome = { under_way: "under way to ", completed: `took ${seconds(duration)}, and is in `, failed: `failed after ${seconds(duration)}: ` };
    return [time_ms, pill(status, "savepoint"), note(outcome[status]), h("code", path), reason && h("p", sentence(reason))];
  };
  const rows = events.map(change);
  // Merged and not sorted, so that events keep their order also where a clock was set back.
  for (const row of savepoints.map(savepoint)) {
    const older = rows.findIndex(([time_ms]) => time_ms <= row[0]);
    rows.splice(older < 0 ? rows.length : older, 0, row);
  }
  const item = ([time_ms, label, ...story]) => h("li", h("time", moment(time_ms)), label, h("div", story));
  return card("Timeline", null, rows.length ? h("ol.events", rows.map(item)) : empty("This job has not been started"));
}

export async function errorsPage(job) {
  const { exceptions, dead_letters, longest_record } = await get(`jobs/${job.id}/errors`);
  const exception = (each) => incident(each, pill(each.restarted ? "restarting" : "failed"));
  const cut = () => h("p.warn", `This record has more than ${count(longest_record)} characters, so it is shortened.`);
  const letter = (each) => incident(each, pill(each.skipped ? "skipped" : "dead letter"), h("pre", each.record), each.shortened && cut());
  const latest = `the latest of ${count(job.dead_lettered + job.skipped)} failed records, each whole up to ${count(longest_record)} characters`;
  return [
    card("Exceptions", note("that restarted or ended the job"), incidents(exceptions.map(exception))),
    card("Dead letters", dead_letters.length > 0 && note(latest), incidents(dead_letters.map(letter))),
  ];
}

function incidents(all) {
  return all.length ? h("div.incidents", { "data-still-while-open": true }, all) : empty("None");
}

function incident({ time_ms, step, error, worker }, fate, ...record) {
  return h(
    "details",
    { "data-key": `${time_ms} ${step} ${worker}` },
    h("summary", h("time", moment(time_ms)), " ", fate, " ", inWorker(worker), step && h("b", step), " ", h("span", error.message.includes(error.type) ? error.message : `${error.type}: ${error.message}`)),
    record,
    error.traceback && h("pre", error.traceback),
    h("p.muted", "The list stands still while this is open."),
  );
}
