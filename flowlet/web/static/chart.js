// A chart of figures over time.

import { h, svg } from "./dom.js";
import { clock } from "./format.js";
import { card, empty } from "./parts.js";

const TONES = ["accent", "good", "other", "warn"];

// `lines` maps each label to its values, one for each of `times`. A null is a gap.
export function chart(title, times, lines, format, { top, tones = TONES } = {}) {
  const series = Object.entries(lines).map(([label, values], index) => ({ label, values, tone: tones[index] }));
  const known = series.flatMap(({ values }) => values).filter((value) => value != null);
  if (times.length < 2 || !known.length) return card(title, null, empty("No figures yet"));
  top ??= roundUp(Math.max(...known));
  const [first, last] = [times[0], times.at(-1)];
  const x = (index) => ((times[index] - first) / (last - first || 1)) * 100;
  const y = (value) => 100 - Math.min(Math.max(value / top, 0), 1) * 100;

  const draw = ({ values, tone }) => {
    const runs = unbroken(values).map((run) => run.map((index) => [x(index).toFixed(2), y(values[index]).toFixed(1)]));
    const line = runs.map((points) => `M${points.join("L")}h0`).join("");
    const area = runs.map((points) => `M${points.join("L")}V100H${points[0][0]}Z`).join("");
    return svg(`g.${tone}`, svg("path.area", { d: area }), svg("path.line", { d: line }));
  };
  const legend = series.map(({ label, values, tone }) => h(`li.${tone}`, label, " ", h("b", format(values.at(-1)))));
  const description = `${title} from ${clock(first)} to ${clock(last)}, at most ${format(Math.max(...known))}`;
  return card(
    title,
    h("ul.legend", legend),
    h(
      "figure.chart",
      { role: "img", "aria-label": description },
      h("div.values", [top, top / 2, 0].map((value) => h("span", format(value)))),
      svg(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        [0, 50, 100].map((level) => svg("line", { x1: 0, x2: 100, y1: level, y2: level })),
        series.map(draw),
      ),
      h("div.times", [first, (first + last) / 2, last].map((time) => h("span", clock(time)))),
    ),
  );
}

function roundUp(value) {
  if (value <= 0) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value * 0.999);
}

// The indexes of each run of values between gaps.
function unbroken(values) {
  const runs = [];
  values.forEach((value, index) => {
    if (value == null) return;
    if (values[index - 1] == null) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}
