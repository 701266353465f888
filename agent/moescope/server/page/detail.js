// The panel beside the heatmap: the experts that stand out, and a layer's experts over time.

import { choose, link } from "./address.js";
import { indexAt, paint, surface, ticks } from "./canvas.js";
import { $, element, fill, pill } from "./dom.js";
import { plotPast, pointAt, shareAt } from "./past.js";
import { scaleFor, total } from "./scales.js";
import { percent, times } from "./text.js";

const RANKED = 4, RANKED_OF_ALL = 12;
const LEFT = 28, AXIS_HEIGHT = 18;
const MOMENTS = 120; // columns of the experts over time
const HINT = "Tap or point at a cell to read it.";

const canvas = $("course");
let view = null, box = null, pointsShown = [];

export function drawDetail(latest) {
  view = latest;
  const { layers, experts, layer, expert, marks, past } = view, mark = marks.get(layer);
  fill($("detail-title"), layer == null ? "All layers" : `Layer ${layer} `, mark && pill(mark.tone, mark.text));
  fill($("layer"), element("option", { value: "" }, "all"), layers.map((own) => element("option", { value: own }, String(own))));
  if ($("layer").value !== String(layer ?? "")) $("layer").value = layer ?? "";
  Object.assign($("expert"), { max: experts - 1, disabled: layer == null });
  if (document.activeElement !== $("expert")) $("expert").value = expert ?? "";
  fill($("ranked-title"), view.scale.isChange ? "Experts that moved most" : "Busiest experts");
  fill($("ranked"), ranked(view));
  $("of-layer").hidden = !past?.shares;
  $("of-expert").hidden = !past?.shares || expert == null;
  if (!past?.shares) return;
  drawCourse(view);
  if (expert == null) return;
  fill($("expert-title"), `Expert ${expert} over time`);
  const about = `Its share of the layer's routes. An even share is ${percent(1 / experts)}.`;
  const shares = past.shares.map((_, point) => shareAt(past, point, expert));
  plotPast($("expert-share"), view, shares, { about, yText: percent, floor: 0, least: 1 / experts });
}

// Of all layers, each layer's first.
function ranked({ layers, experts, row, levels, scale, load }) {
  const weight = (cell) => scale.weight(levels[cell]), byWeight = (one, other) => weight(other) - weight(one);
  const firstOf = (at) => {
    let first = at * experts;
    for (let cell = first + 1; cell < (at + 1) * experts; cell++) if (weight(cell) > weight(first)) first = cell;
    return first;
  };
  const cells = row < 0 ? layers.map((_, at) => firstOf(at)) : Array.from({ length: experts }, (_, at) => row * experts + at);
  const shown = cells.filter((cell) => Number.isFinite(levels[cell])).sort(byWeight).slice(0, row < 0 ? RANKED_OF_ALL : RANKED);
  if (!shown.length) return element("li", { className: "muted" }, "No routes were counted.");
  return shown.map((cell) => {
    const at = Math.floor(cell / experts), expert = cell % experts, share = load.counts[at][expert] / total(load.counts[at]);
    const figures = scale.isChange
      ? `${percent(load.baseline[at][expert])} to ${percent(share)}`
      : `${percent(share)}, ${times(share * experts)} even`;
    const name = row < 0 ? `Layer ${layers[at]}, expert ${expert}` : `Expert ${expert}`;
    return element("li", {}, link({ layer: layers[at], expert }, name), element("span", {}, figures));
  });
}

const momentOf = (column) => view.axis.from + ((column + 0.5) / MOMENTS) * (view.axis.to - view.axis.from);

function drawCourse({ past, axis, experts, expert }) {
  const { pen, width, height, label, outline } = surface(canvas);
  box = { x: LEFT, y: 4, width: width - LEFT - 2, height: height - 4 - AXIS_HEIGHT };
  pointsShown = Array.from({ length: MOMENTS }, (_, column) => pointAt(past, momentOf(column)));
  const byByte = past.levels.map((share) => Math.log2(share * experts)), levels = new Float32Array(experts * MOMENTS).fill(NaN);
  pointsShown.forEach((point, column) => {
    past.shares[point]?.forEach((byte, at) => (levels[at * MOMENTS + column] = byByte[byte]));
  });
  paint(pen, box, levels, MOMENTS, scaleFor(levels, false));
  const middle = (at) => box.y + ((at + 0.5) / experts) * box.height, half = Math.max(3, box.height / experts / 2);
  for (const at of ticks(experts, box.height, 20)) label(at, box.x - 5, middle(at), "right");
  if (expert != null) outline(box.x, middle(expert) - half, box.width, 2 * half);
  label(axis.text(axis.from), box.x, height - 6, "left");
  label(axis.text(axis.to), width, height - 6, "right");
}

function readCourse({ offsetX, offsetY }) {
  const expert = indexAt(offsetY - box.y, box.height, view.experts), column = indexAt(offsetX - box.x, box.width, MOMENTS);
  if (expert == null || column == null) return fill($("course-readout"), HINT);
  const point = pointsShown[column], share = shareAt(view.past, point, expert);
  const reading = point < 0 ? "nothing was recorded" : share == null ? "no traffic" : `expert ${expert} had about ${percent(share)}`;
  fill($("course-readout"), `At ${view.axis.text(momentOf(column))}, ${reading}.`);
}

fill($("course-readout"), HINT);
canvas.onpointermove = readCourse;
canvas.onclick = (event) => {
  readCourse(event);
  choose({ expert: indexAt(event.offsetY - box.y, box.height, view.experts) });
};
$("layer").onchange = ({ target }) => choose({ layer: target.value || null, expert: null });
$("expert").oninput = ({ target }) => choose({ expert: target.validity.valid ? target.value || null : null });
