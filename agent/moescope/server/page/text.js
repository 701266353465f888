// Numbers as text, and elements that hold text. Nothing here parses HTML, so a model's name stays text.

const known = (format) => (value) => (value == null ? "–" : format(value));
export const fixed = (digits) => known((value) => value.toFixed(digits));
export const percent = known((value) => `${(100 * value).toFixed(1)}%`);
export const whole = known((value) => Math.round(value).toLocaleString("en"));
export const gibibytes = known((value) => `${(value / 2 ** 30).toFixed(1)} GiB`);
export const duration = known((s) => (s < 1 ? `${(1000 * s).toFixed(1)} ms` : s < 120 ? `${s.toFixed(1)} s` : `${whole(s / 60)} min`));
export const words = (name) => name.replaceAll("_", " ");

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

// Leaves what has not changed alone, so that text can be selected and copied while the page updates.
export function fill(parent, children) {
  const wanted = children.map((child) => (typeof child === "string" ? document.createTextNode(child) : child));
  wanted.forEach((child, at) => {
    const present = parent.childNodes[at];
    if (!present) parent.append(child);
    else if (!present.isEqualNode(child)) present.replaceWith(child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const definitions = (rows) =>
  rows.filter(Boolean).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("table", {}, element("thead", {}, row("th", headings)), body);
}
