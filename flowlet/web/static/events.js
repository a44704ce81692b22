// What has happened to a job: changes of its status, exceptions and dead letters.

import { get } from "./client.js";
import { h } from "./dom.js";
import { moment, seconds } from "./format.js";
import { card, empty, pill } from "./parts.js";

const ENDS = ["stopped", "finished", "failed"];

const inWorker = (worker) => worker != null && h("b", `worker ${worker} `);

export async function timelinePage(job) {
  const { events } = await get(`jobs/${job.id}/timeline`);
  const item = ({ time_ms, status, reason, worker }, index) => {
    const next = events.slice(0, index).findLast((event) => event.worker === worker || event.worker === null || ENDS.includes(event.status));
    const lasted = seconds(((next?.time_ms ?? job.time_ms) - time_ms) / 1000);
    const note = !ENDS.includes(status) && h("span.muted", `for ${lasted}${reason ? ", because " : ""}`);
    return h("li", h("time", moment(time_ms)), pill(status), h("span", inWorker(worker), note, reason));
  };
  return card("Timeline", null, events.length ? h("ol.events", events.map(item)) : empty("This job has not been started"));
}

export async function errorsPage(job) {
  const { exceptions, dead_letters } = await get(`jobs/${job.id}/errors`);
  const exception = (each) => incident(each, pill(each.restarted ? "restarting" : "failed"));
  const letter = (each) => incident(each, pill(each.skipped ? "skipped" : "dead letter"), h("pre", each.record));
  const note = (text) => h("span.muted", text);
  return [
    card("Exceptions", note("that restarted or ended the job"), exceptions.length ? exceptions.map(exception) : empty("None")),
    card("Dead letters", note("the latest records that a step failed on"), dead_letters.length ? dead_letters.map(letter) : empty("None")),
  ];
}

function incident({ time_ms, step, error, worker }, fate, record) {
  return h(
    "details",
    { "data-key": `${time_ms} ${step} ${worker}` },
    h("summary", h("time", moment(time_ms)), fate, inWorker(worker), step && h("b", step), h("span", error.message.includes(error.type) ? error.message : `${error.type}: ${error.message}`)),
    record,
    h("pre", error.traceback),
  );
}
