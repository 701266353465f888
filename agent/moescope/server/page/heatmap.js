// The layer × expert heatmap, its key, and the reading of a cell by pointer, touch or keyboard.

import { choose } from "./address.js";
import { indexAt, paint, surface, ticks } from "./canvas.js";
import { $, element, fill, pill } from "./dom.js";
import { total } from "./scales.js";
import { percent, times, whole } from "./text.js";

const LEFT = 34, AXIS_HEIGHT = 20, MARGIN = 2;
const USUAL_HEIGHT = 440, LEAST_ROW = 5, MOST_ROW = 36;
const LEAST_OUTLINE = 5;
const LEAP = 16; // cells, with Shift
const KEY_SHADES = 96;
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const canvas = $("heatmap");
let view = null, box = null, pointed = null;

export function drawHeatmap(latest) {
  view = latest;
  const { layers, experts, marks, levels, scale, row, expert } = view;
  const rowHeight = Math.max(LEAST_ROW, Math.min(MOST_ROW, Math.floor(USUAL_HEIGHT / layers.length)));
  canvas.style.height = `${MARGIN + rowHeight * layers.length + AXIS_HEIGHT}px`;
  const { pen, width, label, block, outline } = surface(canvas);
  box = { x: LEFT, y: MARGIN, width: width - LEFT - MARGIN, height: rowHeight * layers.length };
  paint(pen, box, levels, experts, scale);
  const top = (at) => box.y + at * rowHeight, centre = (at) => box.x + ((at + 0.5) / experts) * box.width;
  for (const at of ticks(layers.length, box.height, 14)) label(layers[at], box.x - 11, top(at + 0.5), "right", marks.get(layers[at])?.tone);
  for (const at of ticks(experts, box.width, 30)) label(at, centre(at), box.y + box.height + 11, "center");
  layers.forEach((layer, at) => marks.has(layer) && block(marks.get(layer).tone, box.x - 8, top(at), 5, rowHeight));
  if (row >= 0) outline(box.x, top(row), box.width, rowHeight);
  const cellWidth = Math.max(LEAST_OUTLINE, box.width / experts);
  if (expert != null) outline(centre(expert) - cellWidth / 2, top(row) - 2, cellWidth, rowHeight + 4);
  drawKey(scale);
  readOut();
}

function drawKey(scale) {
  const { below, above, isChange } = scale, { pen, width, label } = surface($("legend"));
  const left = isChange ? 14 : 70, ramp = { x: left, y: 2, width: width - left - 16, height: 9 };
  const sides = Float32Array.from({ length: KEY_SHADES }, (_, at) => (2 * at) / (KEY_SHADES - 1) - 1);
  paint(pen, ramp, sides.map((side) => side * (side > 0 ? above : below)), KEY_SHADES, scale);
  [`1/${2 ** below}`, isChange ? "same" : "even", `${2 ** above}×`].forEach((text, at) => label(text, left + (at * ramp.width) / 2, 21, "center"));
  if (!isChange) {
    paint(pen, { ...ramp, x: 14, width: 22 }, Float32Array.of(-Infinity), 1, scale);
    label("no routes", 0, 21, "left");
  }
  const marked = view.marks.size ? " A bar at the left marks a layer with a fault." : "";
  fill($("legend-text"), `A row is a layer, and a cell is an expert's load against ${isChange ? "its baseline" : "an even share"}.${marked}`);
}

function readOut() {
  const { layers, experts, load, marks } = view, { row, expert } = pointed ?? view;
  $("readout").ariaLive = "off";
  $("readout").classList.toggle("reading", row >= 0);
  if (row < 0) return fill($("readout"), "Tap or point at a cell to read it, or use the arrow keys.");
  const mark = marks.get(layers[row]), name = `Layer ${layers[row]}${expert == null ? "" : `, expert ${expert}`}`;
  const routes = total(load.counts[row]), own = load.counts[row][expert], usual = load.baseline?.[row][expert];
  const parts = [`${load.approximate ? "about " : ""}${whole(own ?? routes)} routes`];
  if (own != null && routes) parts.push(`${percent(own / routes)} of the layer's`, `${times((own / routes) * experts)} even`);
  if (usual != null && routes) parts.push(usual ? `${times(own / routes / usual)} its baseline of ${percent(usual)}` : "none in the baseline");
  fill($("readout"), element("strong", {}, name), `: ${parts.join(", ")} `, mark && pill(mark.tone, mark.text));
}

function cellAt({ offsetX, offsetY }) {
  const row = indexAt(offsetY - box.y, box.height, view.layers.length);
  return row == null ? null : { row, expert: indexAt(offsetX - box.x, box.width, view.experts) };
}

function point(cell) {
  pointed = cell;
  readOut();
}

canvas.onpointermove = (event) => event.pointerType === "mouse" && point(cellAt(event));
canvas.onpointerleave = () => point(null);
canvas.onclick = (event) => {
  const cell = cellAt(event);
  if (cell) choose({ layer: view.layers[cell.row], expert: cell.expert });
};
canvas.onkeydown = (event) => {
  if (event.key === "Escape") choose({ layer: null, expert: null });
  if (!ARROWS[event.key]) return;
  event.preventDefault();
  const [down, right] = ARROWS[event.key].map((by) => by * (event.shiftKey ? LEAP : 1));
  const moved = (at, by, count) => (at == null || at < 0 ? 0 : Math.max(0, Math.min(count - 1, at + by)));
  pointed = null;
  choose({ layer: view.layers[moved(view.row, down, view.layers.length)], expert: moved(view.expert, right, view.experts) });
  $("readout").ariaLive = "polite"; // A reader hears the cell that it chose, and not every update.
};
