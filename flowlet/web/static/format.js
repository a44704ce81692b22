// Figures as people read them. A figure that does not exist is a dash, never a zero.

const NONE = "–";
const orNone = (format) => (value) => (value == null ? NONE : format(value));
const numbers = (options) => new Intl.NumberFormat("en", options).format;
const dates = (options) => new Intl.DateTimeFormat("sv", options).format; // Swedish dates are ISO 8601.
const short = numbers({ maximumSignificantDigits: 3 });

export const count = orNone(numbers({ maximumFractionDigits: 3 }));
export const compact = orNone(numbers({ notation: "compact", maximumSignificantDigits: 3 }));
export const rate = orNone((value) => `${compact(value)}/s`);
export const percent = orNone(numbers({ style: "percent" }));
export const clock = orNone(dates({ timeStyle: "medium" }));
export const moment = orNone(dates({ dateStyle: "short", timeStyle: "medium" }));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const capital = (text) => text.replace(/^[a-z]/, (first) => first.toUpperCase());
export const sentence = (text) => capital(text).replace(/[^.]$/, "$&.");

// A job may count event time from any origin, also one beyond the calendar.
export const eventTime = orNone((ms) => (Math.abs(ms) < 2.5e14 ? moment(ms) : `${count(ms)} ms`));

export const bytes = orNone((value) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${short(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

const UNITS = [[31557600, "y"], [86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]];

export const seconds = orNone((value) => {
  const index = UNITS.findIndex(([size]) => Math.abs(value) >= size);
  const [size, unit] = UNITS.at(index);
  if (size >= 60) {
    const rest = Math.floor((Math.abs(value) % size) / UNITS[index + 1][0]);
    return `${count(Math.trunc(value / size))} ${unit}${rest ? ` ${rest} ${UNITS[index + 1][1]}` : ""}`;
  }
  return `${short(Math.round((value / size) * 100) / 100)} ${unit}`;
});
