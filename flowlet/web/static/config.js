// How a job and its steps are set up. The server has masked the secrets.

import { get } from "./client.js";
import { h } from "./dom.js";
import { card, facts } from "./parts.js";

export async function configPage(job) {
  const config = await get(`jobs/${job.id}/config`);
  const step = ({ name, kind, options, connector }) =>
    card(name, h("span.pill.muted", kind), facts([...flatten(options), ...flatten(connector ?? {})]));
  return [card("Job", h("span.muted", "durations are in seconds"), facts(flatten(config.job))), h("div.cards", config.steps.map(step))];
}

function flatten(settings, prefix = "") {
  return Object.entries(settings).flatMap(([name, value]) => {
    if (value?.constructor === Object && Object.keys(value).length) return flatten(value, `${prefix}${name}.`);
    const text = typeof value === "string" ? value : JSON.stringify(value);
    return [[prefix + name, value == null ? h("span.muted", "none") : h("code", text)]];
  });
}
