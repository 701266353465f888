// Reads a scene's past. Each of its points stands for the `spans` before its `ends`, on the scene's axis.

import { plot } from "./charts.js";

const SLACK = 0.05; // of a span: the ends are rounded.

export function bytesOf(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

// Null without traffic.
export const shareAt = ({ shares, levels }, point, expert) => levels[shares[point]?.[expert]] ?? null;

// The index of the point that holds a moment, or -1.
export function pointAt({ ends, spans }, moment) {
  const at = ends.findIndex((end) => end >= moment);
  return at >= 0 && ends[at] - spans[at] * (1 + SLACK) <= moment ? at : -1;
}

export function plotPast(container, { past, axis, episodes, layer }, values, spec) {
  const xs = [], ys = [];
  past.ends.forEach((end, at) => {
    const start = end - past.spans[at] * (1 + SLACK);
    if (start > past.ends[at - 1]) xs.push(start), ys.push(null); // The line breaks where nothing was recorded.
    xs.push(end), ys.push(values[at]);
  });
  const faults = episodes.filter((own) => own.severity !== "info" && (layer == null || !own.layers.length || own.layers.includes(layer)));
  plot(container, {
    ...spec, xs, ys, range: [axis.from, axis.to], xText: axis.tick,
    bands: faults.map(({ began, ended, severity }) => [began, ended ?? axis.to, severity]),
    describe: (x, y) => `${y == null ? "Not known" : spec.yText(y)} at ${axis.text(x)}`,
  });
}
