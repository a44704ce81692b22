// The workers of a cluster, and the exchanges between them.

import { get } from "./client.js";
import { h } from "./dom.js";
import { bytes, compact, count, percent, plural, seconds } from "./format.js";
import { card, empty, fillMeter, meter, pill, stepAddress, table } from "./parts.js";

const gauge = (bar, share) => h("span.gauge", bar, h("span", percent(share)));

function load({ rates, problem }) {
  if (!rates || problem) return percent(null);
  const busy = Math.min(1, rates.busy);
  return gauge(meter(`busy ${percent(busy)}`, { [busy >= 0.8 ? "warn" : "accent"]: busy }), busy);
}

export async function workersPage(job) {
  const { workers, exchanges } = await get(`jobs/${job.id}/workers`);
  if (!workers.length) return card("Workers", null, empty("This job has one worker"));
  const step = (id, name) => h("a", { href: stepAddress(job, { id }) }, name);
  const age = (ms) => ms && `${seconds(Math.max(1, Math.round((job.time_ms - ms) / 1000)))} ago`;
  const workerColumns = {
    Worker: (worker) => worker.index,
    Status: ({ status, problem }) => [pill(status), " ", problem],
    Process: ({ host, pid }) => h("span.muted", pid && `${pid} on ${host}`),
    Load: load,
    CPU: ({ rates }) => percent(rates?.cpu),
    Memory: (worker) => bytes(worker.memory_bytes),
    "Read/s": ({ rates }) => compact(rates?.records_read),
    Read: (worker) => count(worker.records_read),
    State: (worker) => bytes(worker.state_bytes || null),
    "For others": (worker) => bytes(worker.waiting_bytes),
    Checkpoint: (worker) => age(worker.last_checkpoint_ms) ?? seconds(null),
    Restarts: ({ restarts }) => h(restarts ? "span.warn" : "span.muted", count(restarts)),
  };
  const exchangeColumns = {
    From: (exchange) => step(exchange.from, exchange.sender),
    To: (exchange) => step(exchange.to, exchange.receiver),
    Carries: ({ combined }) => h("span.muted", combined ? "partial results" : "records"),
    "Sent/s": ({ rates }) => compact(rates?.records_sent),
    Sent: (exchange) => count(exchange.records_sent),
    "Bytes/s": ({ rates }) => bytes(rates?.bytes_sent),
    Bytes: (exchange) => bytes(exchange.bytes_sent),
    Waiting: (exchange) => `${bytes(exchange.waiting_bytes)} of ${bytes(exchange.limit_bytes)}`,
    "Fullest pair": ({ fill }) => gauge(fillMeter(fill), fill),
    Unreachable: ({ unreachable }) => (unreachable.length ? h("span.bad", `worker ${unreachable.join(", ")}`) : count(null)),
  };
  const missing = workers.filter((worker) => worker.problem).length;
  return [
    card(
      "Workers",
      h(missing ? "span.warn" : "span.muted", `${plural(workers.length, "worker")}${missing ? `, ${missing} missing` : ""}`),
      table("Workers", workers, workerColumns, ["Worker", "Status", "Process"]),
    ),
    card(
      "Exchanges",
      h("span.muted", "what goes from worker to worker"),
      exchanges.length ? table("Exchanges", exchanges, exchangeColumns, ["From", "To", "Carries"]) : empty("Every record stays in its worker"),
    ),
  ];
}
