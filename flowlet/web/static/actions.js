// The buttons that act on a job, and the questions that they ask first.

import { post, Refused } from "./client.js";
import { h } from "./dom.js";
import { seconds, sentence } from "./format.js";

const NOTICE_MS = 10000;

const ACTIONS = {
  checkpoint: { label: "Checkpoint", done: (answer) => `Checkpoint ${answer.id} took ${seconds(answer.duration)}` },
  savepoint: {
    label: "Savepoint",
    question: (job) => `Take a savepoint of ${job}?`,
    fields: () => [
      h("p.muted", "Reading pauses until the queues are empty. The timeline will show the outcome."),
      h("label", "Name (optional)", h("input", { type: "text", name: "name", autocomplete: "off" })),
    ],
    body: (form) => (form.get("name") ? { name: form.get("name") } : {}),
    done: (answer) => `Saved to ${answer.path}`,
  },
  stop: {
    label: "Stop",
    question: (job) => `Stop ${job}?`,
    fields: ({ exits }) => [
      h("p.muted", "It stops reading, empties its queues and commits.", exits != null && " The worker then exits, and this page cannot start it again."),
      h("label", "Seconds to wait for the queues (optional)", h("input", { type: "number", name: "timeout", min: 0, step: "any" })),
      h("label", h("input", { type: "checkbox", name: "drain" }), " Also fire all windows and finish the job for good"),
    ],
    body: (form) => ({ drain: form.has("drain"), ...(form.get("timeout") && { timeout: Number(form.get("timeout")) }) }),
    done: (answer) => `The job has ${answer.status}`,
  },
  start: { label: "Start", done: (answer) => `The job is ${answer.status}` },
};

const dialog = document.querySelector("dialog");
const underWay = new Set();
// The forms of the actions that have failed, so that what was typed is still there for the next try.
const drafts = new Map();
let noticeTimer;

export function buttons(job) {
  const button = ([action, { label }]) => {
    const [key, obstacle] = [`jobs/${job.id}/${action}`, job.unavailable[action]];
    if (obstacle) return !(action === "start" && job.finished_for_good) && h("button", { "data-key": key, disabled: true, title: sentence(obstacle) }, label);
    const data = { "data-key": key, "data-action": action, "data-job": job.name, "data-exits": job.exits };
    return job.actions.includes(action) && h("button", { ...data, "aria-disabled": underWay.has(key) && "true" }, label);
  };
  return h("div.buttons", Object.entries(ACTIONS).map(button));
}

// In words on the page too, since a phone shows no tooltip.
export function obstacles({ unavailable }) {
  const byReason = Map.groupBy(Object.keys(unavailable), (action) => unavailable[action]);
  const names = new Intl.ListFormat("en", { type: "disjunction" });
  const line = ([reason, actions]) => h("li", h("b", `No ${names.format(actions.map((action) => ACTIONS[action].label))}. `), sentence(reason));
  return byReason.size > 0 && h("ul.obstacles", [...byReason].map(line));
}

// `refresh` shows what has come of it.
export function act(button, refresh) {
  const { key, job, action, exits } = button.dataset;
  const { label, question, fields, body, done } = ACTIONS[action];

  async function send(form) {
    underWay.add(key);
    button.ariaDisabled = "true";
    drafts.delete(key);
    try {
      const answer = await post(key, form ? body(new FormData(form)) : {});
      if (answer.notice) notify("warn", sentence(answer.notice));
      else notify("good", done(answer));
    } catch (error) {
      const problem = error instanceof Refused ? sentence(error.message) : `No answer came, so the ${action} may or may not have happened.`;
      if (form) drafts.set(key, form);
      if (form && [400, 409].includes(error.status) && !dialog.open) ask(form, send, problem);
      else notify("bad", problem);
    }
    underWay.delete(key);
    refresh();
  }

  if (underWay.has(key)) return;
  if (question) ask(drafts.get(key) ?? newForm(question(job), fields({ exits }), label), send);
  else send();
}

function newForm(question, fields, label) {
  const cancel = h("button", { type: "button" }, "Cancel");
  cancel.onclick = () => dialog.close();
  const choices = h("div.buttons", cancel, h("button.primary", label));
  return h("form", { method: "dialog" }, h("h2", { id: "question" }, question), fields, h("p.bad", { role: "alert" }), choices);
}

// The dialog's close event is of no use: it can come when the next question is open.
function ask(form, onYes, problem = "") {
  form.querySelector("[role=alert]").textContent = problem;
  form.onsubmit = () => {
    onYes(form);
  };
  dialog.replaceChildren(form);
  dialog.showModal();
}

function notify(tone, text) {
  const notice = document.querySelector("#notice");
  [notice.className, notice.textContent] = [tone, text];
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), NOTICE_MS);
}
