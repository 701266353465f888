// Numbers, times and names as text. What is not known is a dash.

const known = (format) => (value) => (value == null || Number.isNaN(value) ? "–" : format(value));
const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });
const SECONDS_A_DAY = 86400;

export const fixed = (digits) => known((value) => value.toFixed(digits));
export const percent = known((value) => `${(100 * value).toFixed(value && value < 0.01 ? 2 : 1)}%`);
export const times = known((value) => `${value.toFixed(value < 10 ? 2 : 1)}×`);
export const whole = known((value) => GROUPED.format(value));
export const gibibytes = known((value) => `${(value / 2 ** 30).toFixed(1)} GiB`);
export const milliseconds = known((seconds) => `${(1000 * seconds).toFixed(1)} ms`);
export const words = (name) => name.replaceAll("_", " ");
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const duration = known((seconds) => {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
});

// A Unix time in the browser's zone, with its day if that is needed to tell it apart.
export function clock(unix) {
  const far = Math.abs(Date.now() / 1000 - unix) > SECONDS_A_DAY / 2;
  return `${far ? `${DAY.format(1000 * unix)} ` : ""}${CLOCK.format(1000 * unix)}`;
}

// For example "layers 0-3, 7".
export function numbers(noun, values, most = 8) {
  const runs = [];
  for (const value of values) {
    if (runs.at(-1)?.at(-1) === value - 1) runs.at(-1).push(value);
    else runs.push([value]);
  }
  const named = runs.slice(0, most).map((run) => (run.length > 1 ? `${run[0]}-${run.at(-1)}` : run[0]));
  const others = runs.slice(most).flat().length;
  return `${noun}${values.length === 1 ? "" : "s"} ${named.join(", ")}${others ? ` and ${others} more` : ""}`;
}
