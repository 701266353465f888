// The report: the viewer, fed from the data that `moescope report --html` has put into the file.

import { chosen, link, onChoice } from "./address.js";
import { plot } from "./charts.js";
import { $, element, fill, muted, pill, prose, table } from "./dom.js";
import { card, conditionCard, marksOf, showHealth, showNotes } from "./findings.js";
import { bytesOf, pointAt } from "./past.js";
import { total } from "./scales.js";
import { percent, whole } from "./text.js";
import { drawScene } from "./viewer.js";

const TONES = { healthy: "ok", unknown: "" };
const HALF_WIDE_COLUMNS = 5;

const report = JSON.parse($("report").textContent), { layers, experts, conditions, course } = report;
const marks = marksOf(conditions), middle = ([began, ended]) => Math.round((began + ended) / 2);
const packed = course && bytesOf(course.shares);

function bytesAt(slice, row) {
  const first = (slice * layers.length + row) * experts;
  return packed.subarray(first, first + experts);
}

function countsAt(slice, row) {
  const shares = Array.from(bytesAt(slice, row), (byte) => course.levels[byte]), sum = total(shares);
  return shares.map((share) => share && Math.round((share / sum) * course.routes[slice][row]));
}

const mapped = (source, pick) => Object.fromEntries(Object.entries(source).map(([name, own]) => [name, pick(own)]));

function pastOf(layer) {
  const row = layers.indexOf(layer);
  return {
    layer: layers[row] ?? null,
    ends: course.ends,
    spans: course.ends.map((end, at) => end - (course.ends[at - 1] ?? 0)),
    trends: row < 0 ? course.means : mapped(course.trends, (slices) => slices.map((own) => own[row])),
    shares: row < 0 ? null : course.routes.map((routes, slice) => (routes[row] ? bytesAt(slice, row) : null)),
    levels: course.levels,
    about: "Slice by slice, through the file's tokens.",
  };
}

function loadAt(past, at) {
  const slice = past && at != null ? pointAt(past, at) : -1, { counts, baseline } = report;
  if (slice < 0) return { counts, baseline, caption: "The whole file." };
  const tokens = `tokens ${whole(past.ends[slice] - past.spans[slice])} to ${whole(past.ends[slice])}`;
  return {
    counts: layers.map((_, row) => countsAt(slice, row)),
    baseline,
    approximate: true,
    caption: `Only ${tokens}.`,
    basis: `in ${tokens}`,
    byLayer: mapped(course.trends, (slices) => slices[slice]),
  };
}

function showFindings() {
  const state = card({ tone: TONES[report.state] ?? report.state, title: report.headline, text: report.perplexity });
  const faulty = marks.size > 0 || !(report.state in TONES);
  const cards = conditions.map((own) => conditionCard(own, own.where, course && own.tokens ? middle(own.tokens) : null));
  fill($("findings"), !faulty && state, cards, faulty && report.perplexity && card({ tone: "", title: "Loss", text: report.perplexity }));
}

function layerRows(rows) {
  return rows.map(([name, ...cells]) => {
    const mark = marks.get(+name);
    return [layers.includes(+name) ? [link({ layer: name, expert: null }, name, "map"), " ", mark && pill(mark.tone, mark.text)] : name, ...cells];
  });
}

const sections = report.tables.map((own) => {
  const chart = own.curve && element("div", { className: "plot" }), rows = element("div", {});
  const className = `card ${own.headings.length > HALF_WIDE_COLUMNS ? "whole" : ""}`;
  $("tables").append(element("section", { id: own.key, className }, element("h2", {}, own.title), muted(prose(own.caption)), chart, rows));
  return { ...own, chart, container: rows };
});

const episodeOf = ({ condition, severity, layers, tokens: [began, ended] }) => ({ name: condition, severity, layers, began, ended });

function show() {
  const { layer, at } = chosen(), past = course && pastOf(layer), text = (tokens) => `token ${whole(tokens)}`;
  showFindings();
  drawScene({
    layers, experts, marks, past,
    facts: report.shape,
    load: loadAt(past, at),
    hasBaseline: Boolean(report.baseline),
    show: report.baseline ? "change" : "load",
    figures: { byLayer: report.by_layer, basis: "over the whole file" },
    axis: course && { from: 0, to: course.ends.at(-1), step: past.spans[0], text, tick: whole, whole: "the whole file", about: "in tokens" },
    episodes: conditions.filter((own) => own.tokens).map(episodeOf),
    events: [],
  });
  for (const { container, headings, rows } of sections)
    fill(container, rows.length > 0 && table(headings, headings[0] === "Layer" ? layerRows(rows) : rows));
}

fill($("model"), report.title);
showHealth(TONES[report.state] ?? report.state, report.headline, report.title);
showNotes([report.facts, ...report.notes.map(prose)]);
show();
onChoice(show);
for (const { chart, curve } of sections.filter((own) => own.curve)) {
  const [label, xs, ys] = curve;
  plot(chart, {
    xs, ys, height: 130, range: [xs[0], xs.at(-1)], floor: 0, ceiling: 1, least: 0.1, whole: xs.every(Number.isInteger),
    xText: String, yText: percent, about: `By ${label}.`, describe: (x, y) => `${percent(y)}, with ${label} at ${x}`,
  });
}
