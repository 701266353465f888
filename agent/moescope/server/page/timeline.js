// Episodes and events on the scene's axis, and the slider that takes the heatmap back to a moment.

import { choose, link } from "./address.js";
import { $, element, fill, pill, prose } from "./dom.js";
import { capitalised, numbers, words } from "./text.js";

const EVENT_LANES = { engine: "Restarts", action: "Actions", agent: "Agent" };
const ALWAYS_LISTED = 20; // The latest are listed even if they are older than the axis.
const STOPS = 120; // of the slider; the last is no moment, but the present or the whole file

const slider = Object.assign($("moment"), { min: 0, max: STOPS });
let axis = null;

const fraction = (moment) => Math.max(0, Math.min(1, (moment - axis.from) / (axis.to - axis.from)));
const lookAt = (part) => choose({ at: part < 1 ? Math.round(axis.from + part * (axis.to - axis.from)) : null });

export function drawTimeline(view) {
  const { episodes, events, at } = view;
  axis = view.axis;
  $("timeline").hidden = !axis;
  if (!axis) return;
  const lanes = new Map();
  const mark = (lane, tone, from, to) => {
    if (to < axis.from) return;
    const style = { left: `${(100 * fraction(from)).toFixed(1)}%`, width: `${(100 * (fraction(to) - fraction(from))).toFixed(1)}%` };
    lanes.set(lane, [...(lanes.get(lane) ?? []), element("i", { className: tone, style })]);
  };
  for (const { name, severity, began, ended } of episodes) mark(capitalised(words(name)), severity, began, ended ?? axis.to);
  if (!lanes.size) lanes.set("No episode", []);
  for (const { kind, time } of events) mark(EVENT_LANES[kind], "", time, time);
  fill($("lanes"), [...lanes].map(([name, marks]) => [element("span", {}, name), element("div", { className: "track" }, marks)]));
  fill($("ticks"), [0, 0.5, 1].map((part) => element("span", {}, axis.tick(axis.from + part * (axis.to - axis.from)))));
  fill($("timeline-note"), axis.about);
  slider.value = at == null ? STOPS : Math.min(STOPS - 1, Math.round(STOPS * fraction(at)));
  slider.ariaValueText = at == null ? axis.whole : axis.text(at);

  const listed = [...episodes, ...events].sort((one, other) => (other.began ?? other.time) - (one.began ?? one.time))
    .filter((own, place) => place < ALWAYS_LISTED || (own.time ?? own.ended ?? axis.to) >= axis.from);
  fill($("happenings"), listed.map((own) => (own.kind ? eventItem(own) : episodeItem(own))));
  $("happenings").hidden = !listed.length;
}

// A link to the middle of an episode, or to the present while it goes on.
export const episodeLink = ({ began, ended, layers }, text) =>
  link({ at: ended == null ? null : Math.round((began + ended) / 2), layer: layers[0], expert: null }, text, "map");

function episodeItem(episode) {
  const { name, severity, began, ended, layers, summary } = episode;
  const when = `${axis.tick(began)} ${ended == null ? "and going on" : `to ${axis.tick(ended)}`}`;
  const said = summary ? prose(summary) : layers.length ? `In ${numbers("layer", layers)}.` : null;
  return element("li", {}, episodeLink(episode, when), " ", pill(severity, words(name)), " ", said);
}

const eventItem = ({ time, text }) => element("li", {}, element("span", { className: "muted" }, axis.tick(time)), " ", prose(text));

slider.oninput = () => lookAt(slider.value / STOPS);
// A stop of the slider can be shorter than the least step of the axis, so a key goes by at least that.
slider.onkeydown = (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key], length = axis.to - axis.from;
  if (!by) return;
  event.preventDefault();
  lookAt(Math.max(0, slider.value / STOPS + by * Math.max(1 / STOPS, axis.step / length)));
};
$("lanes").onclick = ({ target, clientX }) => {
  const track = target.closest(".track")?.getBoundingClientRect();
  if (track) lookAt((clientX - track.left) / track.width);
};
