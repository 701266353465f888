// What the agent's status comes to: the header, and the cards about the agent and the chosen engine.

import { prose } from "../dom.js";
import { card, conditionCard } from "../findings.js";
import { capitalised, clock, duration, numbers, words } from "../text.js";
import { episodeLink } from "../timeline.js";

// The states of api/state.py, worst first, and a peer that does not answer.
const TONES = {
  critical: "critical", stalled: "critical", gone: "warning", unreachable: "warning", warning: "warning", unseen: "warning",
  paused: "warning", no_engine: "warning", partly_seen: "info", learning: "", idle: "", healthy: "ok",
};
const ADVICE = {
  gone: "Read the end of the engine's log, and start it again. The timeline shows what came before.",
  stalled: "Read the engine's log and look at its GPUs. If it does not recover, restart it.",
  unseen: "`moescope doctor` says why the hook records nothing.",
};
const STALLED_SECONDS = 10;

export const toneOf = (state) => TONES[state];
const rankOf = (state) => Object.keys(TONES).indexOf(state);
export const worstFirst = (items) => items.toSorted((one, other) => rankOf(one.status) - rankOf(other.status));

const isStalled = (status) => status.age_seconds > STALLED_SECONDS;
const gpusDown = (status) => status.gpus.filter((gpu) => gpu.up === false);
const gpuName = (gpu) => `GPU ${gpu.index ?? gpu.uuid}`;

// For example "1 gone, 2 healthy".
export function tally(items) {
  const states = worstFirst(items).map((item) => item.status);
  return [...new Set(states)].map((state) => `${states.filter((own) => own === state).length} ${words(state)}`).join(", ");
}

// The tone and the words of the header. It says "Healthy" only if every engine and GPU is.
export function headline(status) {
  const { engines } = status, worst = engines.find((engine) => engine.status === status.status);
  const condition = worst?.health.verdicts.find((verdict) => verdict.severity === status.status)?.condition;
  const state = `${capitalised(words(status.status))}${condition ? `: ${words(condition)}` : ""}`;
  const tone = TONES[status.status], text = engines.length > 1 ? `${state} (${worst.model})` : state;
  const down = gpusDown(status).map((gpu) => `${gpuName(gpu)} is down`).join(", ");
  if (isStalled(status)) return ["critical", "The agent is stalled"];
  if (down) return ["critical", tone === "critical" ? `${text}; ${down}` : down];
  if (tone === "critical" || tone === "warning") return [tone, text];
  if (engines.some((engine) => engine.status !== status.status)) return ["info", tally(engines)];
  return [tone, state];
}

// `silence` is the error of the latest request, if the agent has not answered since it gave this status.
export function agentCards(status, silence) {
  const cards = [];
  if (silence) {
    const text = status ? `All below is from ${clock(status.time)}, when it last answered. It then said: ${headline(status)[1]}.` : null;
    const advice = "See whether the agent runs and can be reached; `moescope doctor` helps. The engine serves without it.";
    cards.push({ tone: "critical", title: "The agent does not answer", when: silence.status && silence.message, text, advice });
  } else if (isStalled(status)) {
    const text = "It answers, but has read nothing from the engines since then. All below is from that time.";
    const when = `since ${clock(status.time - status.age_seconds)}`;
    cards.push({ tone: "critical", title: "The agent is stalled", when, text, advice: "Read the agent's log, and restart it." });
  }
  for (const gpu of status ? gpusDown(status) : []) {
    const advice = "Take this machine out of service, and look for Xid errors in its kernel log.";
    cards.push({ tone: "critical", title: `${gpuName(gpu)} is down`, text: `The driver no longer reaches ${gpu.uuid ?? "it"}.`, advice });
  }
  for (const problem of status?.problems ?? []) cards.push({ tone: "warning", title: "The agent has a problem", text: prose(problem) });
  return cards.map(card);
}

export const isFinishedReplay = (engine) => engine.kind === "replay" && !engine.ranks.length;

export function engineCards(status, engine, episodes, isCurrent) {
  const since = (time) => `since about ${clock(time)}, for ${duration(status.time - time)}`;
  const cards = engine.health.verdicts.map((verdict) => [verdict.severity, conditionCard(verdict, since(verdict.since))]);
  const add = (own) => cards.push([own.tone, card(own)]);
  for (const { rank, error, unseen } of engine.ranks) {
    if (error) add({ tone: "warning", title: `Rank ${rank} has stopped recording`, text: error });
    if (unseen) add({ tone: "warning", title: `The hook does not see ${numbers("layer", unseen.layers)}`, advice: unseen.remedy });
  }
  const explained = engine.health.verdicts.some((verdict) => verdict.severity === TONES[engine.status]);
  if (!explained && isCurrent && !isStalled(status)) {
    const began = episodes.find((own) => own.name === engine.status && own.ended == null)?.began;
    const text = `${isFinishedReplay(engine) ? "The replay has ended. " : ""}${engine.status_text}`;
    const past = episodes.findLast((own) => own.ended != null && own.severity !== "info");
    const last = past && [" The last episode was ", episodeLink(past, words(past.name)), `, which ended ${duration(status.time - past.ended)} ago.`];
    const title = capitalised(words(engine.status)), advice = ADVICE[engine.status];
    add({ tone: TONES[engine.status], title, when: began && since(began), text: [prose(text), last], advice });
  }
  const order = (tone) => ["critical", "warning", TONES[engine.status], "info"].indexOf(tone);
  return cards.sort(([one], [other]) => order(one) - order(other)).map(([, made]) => made);
}

export function notes(status, engine) {
  const ofEngine = engine && [
    ...engine.ranks.map((rank) => rank.note),
    ...engine.hook_notes,
    engine.partial && "Other ranks of this engine publish to other agents.",
    ...engine.health.baseline.notes,
  ];
  return [...(ofEngine ?? []), ...status.notes].filter(Boolean).map(prose);
}
