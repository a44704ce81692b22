// The buttons that act on a job, and the questions that they ask first.

import { post, Refused } from "./client.js";
import { h } from "./dom.js";
import { seconds } from "./format.js";

const NOTICE_MS = 10000;

const ACTIONS = {
  checkpoint: { label: "Checkpoint", done: (answer) => `Checkpoint ${answer.id} took ${seconds(answer.duration)}` },
  savepoint: {
    label: "Savepoint",
    question: (job) => `Take a savepoint of ${job}?`,
    fields: () => [
      h("p.muted", "Reading pauses until the queues are empty."),
      h("label", "Name (optional)", h("input", { type: "text", name: "name", autocomplete: "off" })),
    ],
    body: (form) => (form.get("name") ? { name: form.get("name") } : {}),
    done: (answer) => `Saved to ${answer.path}`,
  },
  stop: {
    label: "Stop",
    question: (job) => `Stop ${job}?`,
    fields: () => [
      h("p.muted", "It stops reading, empties its queues and commits. A worker then exits, and takes this page with it."),
      h("label", h("input", { type: "checkbox", name: "drain" }), " Also fire all windows and finish the job for good"),
    ],
    body: (form) => ({ drain: form.has("drain") }),
    done: (answer) => `The job has ${answer.status}`,
  },
  start: { label: "Start", done: (answer) => `The job is ${answer.status}` },
};

const underWay = new Set();
let noticeTimer;

export function buttons(job) {
  const button = (action) => {
    const key = `jobs/${job.id}/${action}`;
    const data = { "data-key": key, "data-action": action, "data-job": job.name };
    return h("button", { ...data, "aria-disabled": underWay.has(key) && "true" }, ACTIONS[action].label);
  };
  return h("div.buttons", job.actions.map(button));
}

export async function act(button) {
  const { key, job, action } = button.dataset;
  const { label, question, fields, body, done } = ACTIONS[action];
  if (underWay.has(key)) return;
  const form = question && (await ask(question(job), fields(), label));
  underWay.add(key);
  button.ariaDisabled = "true";
  try {
    notify("good", done(await post(key, form ? body(form) : {})));
  } catch (error) {
    notify("bad", error instanceof Refused ? error.message : `No answer came, so the ${action} may or may not have happened`);
  } finally {
    underWay.delete(key);
  }
}

// Resolves only on a yes. The dialog's close event is of no use: it can come when the next question is open.
function ask(question, fields, label) {
  const dialog = document.querySelector("dialog");
  const cancel = h("button", { type: "button" }, "Cancel");
  const choices = h("div.buttons", cancel, h("button.primary", label));
  const form = h("form", { method: "dialog" }, h("h2", { id: "question" }, question), fields, choices);
  cancel.onclick = () => dialog.close();
  dialog.replaceChildren(form);
  dialog.showModal();
  return new Promise((resolve) => (form.onsubmit = () => resolve(new FormData(form))));
}

function notify(tone, text) {
  const notice = document.querySelector("#notice");
  [notice.className, notice.textContent] = [tone, text];
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), NOTICE_MS);
}
