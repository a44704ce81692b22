// Shows the page that the address names, and keeps it fresh.

import { act } from "./actions.js";
import { exit, Refused, token } from "./client.js";
import { update } from "./dom.js";
import { capital, moment } from "./format.js";
import { revealBottleneck } from "./graph.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { card, empty, tab } from "./parts.js";
import { processPage } from "./process.js";
import { address, path } from "./view.js";

const REFRESH_MS = 1000;
const THEME = "flowlet theme";

const $ = (selector) => document.querySelector(selector);
const main = $("main");
let timer;
let latestRefresh = 0;
let answeredAt = null;
let shownPath = null;

function render(section, ...rest) {
  if (section === "process") return processPage();
  return section === "jobs" && rest[0] ? jobPage(...rest) : jobsPage();
}

async function refresh() {
  clearTimeout(timer);
  const [mine, hash] = [++latestRefresh, location.hash];
  const route = path().split("/").map(encodeURIComponent);
  const inProcess = route[0] === "process";
  update($("#sections"), tab("Jobs", address(""), !inProcess), tab("Process", address("process"), inProcess));
  const outcome = await render(...route).catch((error) => error);
  if (mine !== latestRefresh || hash !== location.hash) return;
  const locked = outcome instanceof Refused && outcome.status === 401;
  $("#sign-in").hidden = !locked;
  $("#sign-out").hidden = locked || !token.get();
  if (locked) return askForToken();
  if (outcome instanceof Refused) show({ title: "Error", content: card("This page cannot be shown", null, empty(outcome.message)) });
  else if (outcome instanceof Error) showOutage(outcome);
  else show(outcome);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function show({ title, content }) {
  answeredAt = Date.now();
  document.title = `${title} · flowlet`;
  const hadFocus = main.contains(document.activeElement);
  update(main, content);
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  if (path() !== shownPath) scrollTo(0, 0);
  shownPath = path();
  revealBottleneck();
  if (exit) showExit();
  else setConnection("good", "Live");
  main.className = exit ? "exited" : "";
}

function showExit() {
  const advice = exit === "finished" ? "" : " To start it again, run the same flowlet run command. With --stay-up, a worker keeps this page, and has Start.";
  setConnection(exit === "failed" ? "bad" : "muted", capital(exit), `The job has ${exit}, and its worker has exited.${advice}`);
}

function showOutage(error) {
  // A page that was drawn after its job's end is still true, unless the address has moved on.
  main.classList.toggle("stale", !main.matches(".exited") || path() !== shownPath);
  if (exit) return showExit();
  console.warn(error);
  const age = answeredAt ? ` What you see is from ${moment(answeredAt)}, and is not live.` : "";
  setConnection("bad", "Offline", `The server does not answer.${age} Trying again.`);
}

function setConnection(tone, word, outage = "") {
  $("#connection").className = $("#outage").className = tone;
  update($("#connection"), new Text(word));
  update($("#outage"), new Text(outage));
  $("#outage").hidden = !outage;
}

function askForToken() {
  $("#refusal").textContent = token.get() ? "That token was refused." : "";
  token.forget();
  answeredAt = null;
  main.replaceChildren();
  document.title = "Sign in · flowlet";
  setConnection("muted", "Signed out");
  $("#sign-in input").focus();
}

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  token.set(event.target.elements.token.value.trim());
  event.target.reset();
  refresh();
};
$("#sign-out").onclick = () => {
  token.forget();
  refresh();
};
main.onclick = (event) => {
  const button = event.target.closest("[data-action]");
  if (button) act(button, refresh);
};

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";
$("#theme").onclick = () => {
  const now = root.dataset.theme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = now === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
};

// A hidden tab asks for nothing, so on its return its figures are old until the first answer.
document.onvisibilitychange = () => {
  if (document.hidden || !$("#sign-in").hidden) return;
  main.classList.add("stale");
  refresh();
};
onhashchange = refresh;
refresh();
