// The cards at the top, which say what is wrong, where and since when, and what to do.

import { link } from "./address.js";
import { $, element, fill, prose } from "./dom.js";
import { capitalised, numbers, words } from "./text.js";

export function showHealth(tone, text, subject) {
  $("health").className = `pill ${tone}`;
  fill($("health"), text);
  document.title = `${text} · ${subject}`;
}

export function card({ tone, title, when, text, advice, place }) {
  return element(
    "section",
    { className: `card finding ${tone}` },
    element("h2", {}, element("span", { className: "toned" }, title), when && element("small", {}, when), place),
    text && element("p", {}, text),
    advice && element("p", {}, element("strong", {}, "What to do: "), prose(advice)),
  );
}

// `at` is the moment at which to show it, if not the present.
export function conditionCard({ condition, severity, layers, experts, summary, advice }, when, at = null) {
  // The experts are those of the worst layer, which only the summary names.
  const layer = layers.length === 1 ? layers[0] : +(summary.match(/(?:worst|starts) in layer (\d+)/)?.[1] ?? layers[0]);
  const place = layers.length > 0 && link({ layer, expert: experts[0], at }, `Show ${numbers("layer", [layer])}`, "map");
  const title = `${capitalised(severity)}: ${words(condition)}`;
  return card({ tone: severity, title, when, text: prose(summary), advice, place });
}

// By layer, the worst tone and the names of its faults.
export function marksOf(conditions) {
  const marks = new Map();
  for (const severity of ["critical", "warning"])
    for (const { condition, layers } of conditions.filter((own) => own.severity === severity))
      for (const layer of layers) {
        const { tone, names } = marks.get(layer) ?? { tone: severity, names: new Set() };
        marks.set(layer, { tone, names, text: [...names.add(words(condition))].join(", ") });
      }
  return marks;
}

export const showNotes = (notes) => fill($("notes"), notes.map((note) => element("li", {}, note)));
