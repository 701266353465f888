// Elements that hold text. Nothing in the viewer parses HTML, so a model's name stays text.

const NARROW_COLUMNS = 3; // A table with more is laid out row by row on a phone.

export const $ = (id) => document.getElementById(id);

const nodes = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));

export function element(tag, { dataset, style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.dataset, dataset);
  Object.assign(made.style, style);
  made.append(...nodes(children));
  return made;
}

// Changes only what differs, so that the focus and selected text survive an update.
export function fill(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((child, at) => {
    const present = parent.childNodes[at];
    if (!present) parent.append(child);
    else if (present.isEqualNode(child)) return;
    else if (present instanceof Element && present.tagName === child.tagName) morph(present, child);
    else present.replaceWith(child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function morph(present, wanted) {
  for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (name === "style") present.style.cssText = value; // The page's policy forbids setting it as an attribute.
    else present.setAttribute(name, value);
  }
  fill(present, [...wanted.childNodes]);
}

export const pill = (tone, text) => element("span", { className: `pill ${tone}` }, text);
export const muted = (...children) => element("p", { className: "muted" }, children);

// What stands between backticks becomes code.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", {}, part) : part));

export const definitions = (rows) =>
  rows.filter(Boolean).map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);

export function table(headings, rows) {
  const cell = (content, at) => element("td", { dataset: { label: headings[at] } }, content);
  return element(
    "table",
    { className: headings.length > NARROW_COLUMNS ? "wide" : "" },
    element("thead", {}, element("tr", {}, headings.map((heading) => element("th", {}, heading)))),
    element("tbody", {}, rows.map((cells) => element("tr", {}, cells.map(cell)))),
  );
}
