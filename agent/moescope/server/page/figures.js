// The figures of the chosen layer, or of all: the trends with their charts, and the table of the others.

import { $, element, fill, muted, table } from "./dom.js";
import { MEASURES, figure } from "./measures.js";
import { plotPast } from "./past.js";

const cards = Object.entries(MEASURES).filter(([, measure]) => measure.trend).map(([name, measure]) => {
  const [value, basis, chart] = [element("strong", {}), muted(), element("div", { className: "plot" })];
  const card = element("section", { id: name, className: "card" }, element("h2", {}, measure.title, value), basis, chart, muted(measure.about));
  $("trends").append(card);
  return { name, measure, card, value, basis, chart };
});

// The load on show may be of other tokens than the scene's own figures. Then both are given, each with its basis.
export function drawFigures(view) {
  const { figures, load, past, layer, row } = view, subject = layer == null ? "Mean of layers" : `Layer ${layer}`;
  const known = (name) => figure(figures.byLayer, name, -1) != null;
  for (const { name, measure, card, value, basis, chart } of cards) {
    const values = past?.trends[measure.key ?? name], shown = load.byLayer && figure(load.byLayer, name, row);
    // Of the two kinds of overflow, only the one that is known shows the trend that they share.
    card.hidden = !known(name) && (measure.key || !values?.some((own) => own != null));
    const own = measure.format(figure(figures.byLayer, name, row));
    const first = shown == null ? own : measure.format(shown);
    fill(value, first);
    fill(basis, `${subject}, ${shown == null ? figures.basis : load.basis}.`, first !== own && ` It is ${own} ${figures.basis}.`);
    chart.hidden = !values;
    if (values && !card.hidden) plotPast(chart, view, values, { ...measure.trend, yText: measure.format, about: past.about });
  }
  const others = Object.entries(MEASURES).filter(([name, measure]) => !measure.trend && known(name));
  $("figures").parentNode.hidden = !others.length;
  fill($("figures-title"), `${subject}, ${figures.basis}`);
  const rows = others.map(([name, { title, format, about }]) => [title, format(figure(figures.byLayer, name, row)), muted(about)]);
  fill($("figures"), table(["Figure", "Value", "Meaning"], rows));
}
