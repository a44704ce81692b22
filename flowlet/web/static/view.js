// The address holds the whole view: the page in its path, and how far back the charts go in `?span=`.

import { h } from "./dom.js";

const SPANS = new Map([["180", "3 minutes"], ["3600", "1 hour"]]);
const [USUAL] = SPANS.keys();

export const path = () => location.hash.split("?")[0].replace(/^#\/?/, "");

function span() {
  const asked = new URLSearchParams(location.hash.split("?")[1]).get("span");
  return SPANS.has(asked) ? asked : USUAL;
}

// Every link is made here, so that the span goes along from page to page.
export const address = (to, seconds = span()) => `#/${to}${seconds === USUAL ? "" : `?span=${seconds}`}`;
export const spanQuery = () => `?seconds=${span()}`;

export function charts(...all) {
  const choice = ([seconds, label]) => h("a", { href: address(path(), seconds), "aria-current": seconds === span() && "true" }, label);
  const heading = h("div.heading", h("h2", "Over time"), h("div.buttons.spans", [...SPANS].map(choice)));
  return h("section.stack", { "data-key": "charts" }, heading, h("div.cards", all));
}
