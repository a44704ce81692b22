// How far back the charts go.

import { h } from "./dom.js";

const SPANS = { 180: "3 minutes", 3600: "1 hour" };
let chosen = "180";

export const spanQuery = () => `?seconds=${chosen}`;
export const chooseSpan = (button) => (chosen = button.dataset.span);

export function charts(...all) {
  const choice = ([span, label]) => h("button", { "data-span": span, "aria-pressed": String(span === chosen) }, label);
  const heading = h("div.heading", h("h2", "Over time"), h("div.buttons", Object.entries(SPANS).map(choice)));
  return h("section.stack", { "data-key": "charts" }, heading, h("div.cards", all));
}
