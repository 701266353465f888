// The figures, each with the words that explain it.
// A trend is a figure with a chart. `least` is the narrowest range that it shows, so that noise looks like no event.

import { fixed, percent, times } from "./text.js";

const OVERFLOW = { format: percent, trend: { least: 0.05, floor: 0 } };

export const MEASURES = {
  elbi: {
    title: "ELBI", format: fixed(2), trend: { least: 0.2 },
    about: "Load balance: 1 minus the load's standard deviation over its mean. 1 is even, but healthy models are often near 0.",
  },
  spread: {
    title: "Spread", format: fixed(3), trend: { least: 0.1, floor: 0, ceiling: 1 },
    about: "How widely the load is shared: 1 is even, and 0 is every token on the same experts, a collapse.",
  },
  router_entropy: {
    title: "Router entropy", format: fixed(2), trend: { least: 0.3, floor: 0 },
    about: "How undecided the router is about a token, in nats. A step in it means that its scores changed.",
  },
  overflow_modelled: {
    ...OVERFLOW, title: "Overflow, modelled", key: "overflow",
    about: "Routes that a capacity limit would drop, if there were one. None were really dropped.",
  },
  overflow_dropped: {
    ...OVERFLOW, title: "Overflow, dropped", key: "overflow",
    about: "Routes that the engine dropped, since their expert was full.",
  },
  unique_per_step: {
    title: "Experts a step", format: fixed(1), trend: { least: 4, floor: 0 },
    about: "The experts of a layer that one step uses. Their weights must all be read.",
  },
  peak_to_mean: { title: "Busiest expert", format: times, about: "Its load over the mean of its layer." },
  unique_per_window: { title: "Experts in use", format: fixed(0), about: "Those of a layer that had any route." },
  load_entropy: { title: "Load entropy", format: fixed(2), about: "The entropy of the experts' shares, in nats." },
  drift_bits: { title: "Drift", format: fixed(4), about: "How far the load is from the baseline, in bits. 0 is the same." },
  nonfinite: { title: "Non-finite logits", format: percent, about: "Tokens whose router scores hold NaN or infinity." },
  device_elbi: { title: "Device ELBI", format: fixed(2), about: "ELBI of the load on each GPU." },
  cross_device: { title: "Cross-device share", format: percent, about: "Routes that leave their token's GPU." },
  cache_miss: { title: "Cache misses", format: percent, about: "Routes whose expert had to be loaded first." },
  coverage: { title: "Coverage", format: percent, about: "The share of the engine's tokens that the hook saw." },
};

// Of one layer, or the mean of those that are known if `row` is -1.
export function figure(byLayer, name, row) {
  if (row >= 0) return byLayer[name]?.[row] ?? null;
  const known = (byLayer[name] ?? []).filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}
