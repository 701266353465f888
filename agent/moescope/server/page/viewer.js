// Draws a scene, which is one model's routing. The live page makes it from the API, and the report from its own data.
//
//   layers, experts, facts   the model's own layer numbers, its experts in a layer, and a line about it
//   marks                    by layer, its faults
//   load                     what the heatmap shows: `counts`, a `caption`, and `baseline` shares if they are at hand.
//                            With `byLayer` and `basis`, it is of other tokens than the figures.
//   hasBaseline, show        whether the change can be shown, and what is shown unless the reader chooses
//   figures                  `byLayer`, and their `basis` in words
//   axis                     `from` and `to`, in seconds or tokens, and how to write them; null without an order
//   past                     `ends`, `spans`, `trends`, and the experts' `shares` of its `layer`, as indices of `levels`
//   episodes, events         on that axis

import { chosen, link, switches } from "./address.js";
import { onRestyle } from "./canvas.js";
import { drawDetail } from "./detail.js";
import { $, fill } from "./dom.js";
import { drawFigures } from "./figures.js";
import { drawHeatmap } from "./heatmap.js";
import { levelsOf, scaleFor } from "./scales.js";
import { drawTimeline } from "./timeline.js";

const SHOWS = { load: "Load", change: "Change from the baseline" };

let drawn = null;

export function drawScene(scene) {
  drawn = scene;
  $("scene").hidden = !scene;
  if (!scene) return;
  const choice = chosen(), { load, experts, axis } = scene;
  const row = scene.layers.indexOf(choice.layer), layer = scene.layers[row] ?? null;
  const expert = load.counts[row]?.[choice.expert] == null ? null : choice.expert;
  const isChange = (choice.show ?? scene.show) === "change" && Boolean(load.baseline);
  const levels = levelsOf(load.counts, experts, isChange ? load.baseline : null);
  const past = scene.past?.layer === layer ? scene.past : null, at = axis ? choice.at : null;
  const view = { ...scene, row, layer, expert, at, past, levels, scale: scaleFor(levels, isChange) };

  fill($("facts"), scene.facts);
  fill($("shows"), scene.hasBaseline && switches("show", SHOWS, isChange ? "change" : "load"));
  fill($("window"), load.caption, at != null && [" ", link({ at: null }, `Show ${axis.whole}`)]);
  $("window").className = at == null ? "muted" : "looking-back";
  drawTimeline(view);
  drawHeatmap(view);
  drawDetail(view);
  drawFigures(view);
}

onRestyle(() => drawScene(drawn));
