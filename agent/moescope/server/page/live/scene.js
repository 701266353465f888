// Makes the viewer's scene from the agent's answers. Its axis is Unix time, by the agent's clock.

import { marksOf } from "../findings.js";
import { bytesOf } from "../past.js";
import { clock, whole } from "../text.js";

// In seconds: the most and the least that the axis spans, and a point's length.
export const SPANS = {
  recent: { title: "2 minutes", most: 120, least: 30, step: 1 },
  hour: { title: "1 hour", most: 3600, least: 300, step: 30 },
};
const ZONE = new Intl.DateTimeFormat().resolvedOptions().timeZone;

export function sceneOf({ status, engine, heatmap, history, timeline, span, at }) {
  const { episodes = [], events = [] } = timeline ?? {}, now = status.time - status.age_seconds;
  const basis = heatmap.over === "replay" ? "over the whole replay" : `in the ${status.window_seconds} s to ${clock(now)}`;
  const thenHeld = episodes.filter(({ began, ended }) => began <= at && at <= (ended ?? Infinity));
  const { most, least, step } = SPANS[span];
  const first = Math.min(now - least, ...episodes.map((own) => own.began), ...events.map((own) => own.time));
  return {
    layers: engine.layers, experts: engine.experts, episodes, events,
    facts: `${engine.layers.length} layers × ${engine.experts} experts, top-${engine.top_k}`,
    marks: marksOf(at == null ? engine.health.verdicts : thenHeld.map((own) => ({ ...own, condition: own.name }))),
    load: loadOf(heatmap, basis, at),
    hasBaseline: engine.health.baseline.state !== "learning",
    figures: { byLayer: engine.by_layer, basis },
    axis: { from: Math.max(now - most, first), to: now, step, text: clock, tick: clock, whole: "the latest", about: `${ZONE} time` },
    past: history && {
      ...history,
      ends: history.ages.map((age) => history.time - age),
      spans: history.seconds,
      shares: history.packed?.map((own) => own && bytesOf(own)),
      about: `Each point is of the ${status.window_seconds} s before it.`,
    },
  };
}

function loadOf({ counts, baseline, over, tokens, times, by_layer: byLayer }, basis, at) {
  const load = { counts, baseline }, counted = `${whole(tokens)} tokens`;
  if (over === "latest") {
    const caption = `The latest ${counted}, as the verdicts see them. Earlier ones are left out, since a fault has just begun or ended.`;
    return { ...load, byLayer, caption, basis: `in the latest ${counted}` };
  }
  if (over !== "past") return { ...load, caption: `${tokens ? counted : "No tokens"} ${basis}.` };
  if (!times) return { ...load, caption: `Nothing is recorded of ${clock(at)}. The agent keeps an hour, and not across its own restart.` };
  const then = `from ${clock(times[0])} to ${clock(times[1])}`;
  return { ...load, byLayer, approximate: true, caption: `Looking back: ${tokens ? counted : "no traffic"} ${then}.`, basis: then };
}
