// The live page: polls the agent, and keeps the viewer in step with it.

import { chosen, onChoice, remember, switches } from "../address.js";
import { $, fill } from "../dom.js";
import { card, showHealth, showNotes } from "../findings.js";
import { drawScene } from "../viewer.js";
import { drawActions, onAction, showProblem } from "./actions.js";
import { get, reasonOf, takeTokenFromAddress } from "./api.js";
import { drawCheck } from "./check.js";
import { drawOverview, surveyIfDue } from "./overview.js";
import { controller, engineFacts, gpus, waiting } from "./panels.js";
import { SPANS, sceneOf } from "./scene.js";
import { agentCards, engineCards, headline, notes } from "./status.js";

const POLL_MS = 1000;
const HIDDEN_POLL_MS = 10000; // A hidden tab still keeps the verdict in its title.

let state = {}; // the agent's latest answers, and what could not be had
let followed = null; // the engine that the page chose by itself, and leaves for a worse one
let running = false, again = false;

const is = (labels) => (engine) => engine.model === labels?.model && (labels.engine ?? engine.engine) === engine.engine;

function engineToShow({ engines, status }) {
  const asked = chosen(), named = engines.find(is(asked)), worst = engines.find((engine) => engine.status === status);
  if (asked.model && !is(followed)(asked)) {
    followed = null;
    return named ?? worst;
  }
  const engine = named?.status === status ? named : worst;
  if (engine) remember((followed = { model: engine.model, engine: engine.engine }));
  return engine;
}

// A moment that the short span no longer holds is shown in the long one.
function spanToShow({ time }) {
  const { span, at } = chosen();
  return span === "hour" || (at != null && time - at > SPANS.recent.most) ? "hour" : "recent";
}

async function update() {
  let status;
  try {
    status = await get("status");
  } catch (error) {
    state.silence = error;
    return render();
  }
  surveyIfDue(status).then((asked) => asked && render(), showProblem);
  const engine = engineToShow(status), { layer: wanted, at, show } = chosen();
  const next = { status, engine, at, span: spanToShow(status), failures: [] }, isNew = !state.heatmap || !engine || !is(state.engine)(engine);
  if (engine) {
    const labels = { model: engine.model, engine: engine.engine }, layer = engine.layers.includes(wanted) ? wanted : null;
    const part = (path, values) => get(path, { ...labels, ...values }).catch((error) => void next.failures.push([path, error]));
    const parts = [
      part("heatmap", { at, latest: true, baseline: show === "change" }),
      part("history", { layer, span: next.span, packed: true }),
      part("timeline"),
    ];
    if (isNew || status.status !== state.status.status) { // What matters most does not wait for the rest.
      showHealth(...headline(status), "moescope");
      state = { ...next, heatmap: await parts[0] };
      if (isNew) render();
    }
    const [heatmap, history, timeline] = await Promise.all(parts);
    Object.assign(next, { heatmap, history: history && { ...history, layer }, timeline });
  }
  state = next;
  render();
}

function render() {
  const { status, engine, silence, heatmap, timeline, failures = [] } = state, asked = chosen();
  document.body.classList.toggle("offline", Boolean(silence));
  showHealth(...(silence ? ["critical", "The agent does not answer"] : headline(status)), "moescope");
  const lacking = failures.map(([path, error]) => `The ${path} could not be loaded: ${reasonOf(error)}. The status is current.`);
  if (engine && asked.model && !status.engines.some(is(asked))) lacking.push(`This agent has no engine of ${asked.model}, which the address names.`);
  fill($("alerts"), agentCards(status, silence));
  if (!status) return;
  drawOverview(status, engine);
  drawActions(status);
  fill($("model"), engine?.model ?? "No engine yet");
  fill(
    $("findings"),
    engine && engineCards(status, engine, timeline?.episodes ?? [], !silence),
    lacking.length > 0 && card({ tone: "info", title: "Not everything is shown", text: lacking.join(" ") }),
  );
  showNotes(notes(status, engine));
  $("replay").hidden = engine?.kind !== "replay";
  $("waiting").hidden = Boolean(engine);
  fill($("waiting"), !engine && waiting(status));
  $("hardware").hidden = $("panels").hidden = false;
  fill($("gpus"), gpus(status));
  if (!engine || heatmap?.layers.length !== engine.layers.length) return drawScene(null);
  fill($("spans"), switches("span", { recent: SPANS.recent.title, hour: SPANS.hour.title }, state.span));
  fill($("engine"), engineFacts(status, engine));
  fill($("control"), controller(engine.control));
  $("scene").hidden = false;
  drawCheck(engine.stale ? null : engine.check, status.time - status.age_seconds);
  drawScene(sceneOf(state));
}

// One update runs at a time. What is chosen meanwhile gets another.
async function refresh() {
  again = running;
  if (running) return;
  running = true;
  try {
    await update();
  } finally {
    running = false;
  }
  if (again) await refresh();
}

function follow() {
  takeTokenFromAddress();
  if (state.status) render();
  refresh();
}

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  }
}

onChoice(follow);
onAction(follow);
document.addEventListener("visibilitychange", refresh);
takeTokenFromAddress();
poll();
