// Line and bar charts, drawn by uPlot. A point is read by pointing at it, tapping it, or with the arrow keys.

import { FONT, onRestyle, theme } from "./canvas.js";
import { element, fill } from "./dom.js";

const X_AXIS_HEIGHT = 20, Y_AXIS_WIDTH = 46;
const FEW_POINTS = 3; // So few may make no line, and are drawn as dots.
const HEADROOM = 1.15;
const WHOLE_STEPS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048];
const NOWHERE = { left: -1, top: -1 };
const charts = new Map(); // by their containers

// A chart that is out of view is brought up to date when it comes into view.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const chart = Object.assign(charts.get(target), { inView: isIntersecting });
    if (isIntersecting && chart.behind) draw(target, chart);
  }
});
onRestyle(() => charts.forEach((chart, container) => draw(container, chart)));

// spec: `xs` and `ys`; `range` of x; `xText` and `yText` format them, and `describe(x, y)` a point; `about` is said
// while no point is read; `bands` are [from, to, tone] in x; `bars` or `whole` for whole xs; `least`, `floor` and
// `ceiling` bound the range of y.
export function plot(container, spec) {
  if (!charts.has(container)) {
    charts.set(container, { inView: true });
    watcher.observe(container);
  }
  const chart = Object.assign(charts.get(container), { spec, behind: true });
  if (chart.inView) draw(container, chart);
}

function draw(container, chart) {
  const width = container.clientWidth, { xs, ys, height = 96 } = chart.spec;
  if (!width) return;
  chart.plot ??= create(container, chart, { width, height });
  chart.behind = false;
  chart.plot.batch(() => {
    if (chart.plot.width !== width) chart.plot.setSize({ width, height });
    chart.plot.setData([xs, ys]);
  });
  readOut(chart, chart.plot.cursor.idx);
}

function create(container, chart, size) {
  const { bars, whole } = chart.spec, accent = () => theme("accent");
  const axis = (text, own) => ({
    font: FONT, stroke: () => theme("muted"), ticks: { show: false }, gap: 4,
    grid: { stroke: () => theme("line"), width: 1 }, values: (_, splits) => splits.map(chart.spec[text]), ...own,
  });
  const series = bars ? { paths: uPlot.paths.bars({ size: [0.8] }), fill: accent, width: 0 } : { width: 2 };
  const hasFewPoints = (own) => !bars && own.data[1].filter((y) => y != null).length <= FEW_POINTS;
  chart.readout = element("p", {});
  const made = new uPlot({
    ...size,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: { x: { time: false, range: () => chart.spec.range }, y: { range: (_, min, max) => rangeOf(min, max, chart.spec) } },
    axes: [
      axis("xText", { size: X_AXIS_HEIGHT, grid: { show: false }, ...(bars || whole ? { space: 28, incrs: WHOLE_STEPS } : { space: 76 }) }),
      axis("yText", { size: Y_AXIS_WIDTH, space: 22 }),
    ],
    series: [{}, { stroke: accent, points: { show: hasFewPoints }, ...series }],
    hooks: { drawClear: [(own) => drawBands(own, chart.spec.bands ?? [])], setCursor: [(own) => readOut(chart, own.cursor.idx)] },
  }, [[], []], container);
  container.append(chart.readout);
  Object.assign(container, { tabIndex: 0, role: "group", ariaLabel: "Chart. The arrow keys read its points.", onkeydown: (event) => step(made, event) });
  container.onblur = () => made.setCursor(NOWHERE);
  return made;
}

function rangeOf(min, max, { least = 0, floor = -Infinity, ceiling = Infinity, bars }) {
  if (min == null) return [0, 1];
  const size = Math.max(least, HEADROOM * (bars ? max : max - min));
  const low = bars ? 0 : Math.max(floor, Math.min(ceiling - size, (min + max - size) / 2));
  return [low, Math.min(ceiling, low + size)];
}

function drawBands(own, bands) {
  const { left, top, width, height } = own.bbox, x = (value) => Math.min(left + width, Math.max(left, own.valToPos(value, "x", true)));
  for (const [from, to, tone] of bands) {
    own.ctx.save();
    Object.assign(own.ctx, { fillStyle: theme(tone), globalAlpha: 0.2 }).fillRect(x(from), top, x(to) - x(from), height);
    own.ctx.restore();
  }
}

function readOut({ spec, readout }, at) {
  const reading = spec.xs[at] != null;
  readout.className = reading ? "" : "muted";
  fill(readout, reading ? spec.describe(spec.xs[at], spec.ys[at]) : spec.about);
}

function step(own, event) {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key], xs = own.data[0];
  if (event.key === "Escape") own.setCursor(NOWHERE);
  if (!by || !xs.length) return;
  event.preventDefault();
  const at = own.cursor.idx ?? (by > 0 ? -1 : xs.length);
  own.setCursor({ left: own.valToPos(xs[at + by] ?? xs[at], "x"), top: 1 });
}
