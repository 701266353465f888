// Polls the agent and keeps the page in step with it.

import { drawHeatmap, drawLegend, drawTimeline, drawTrend } from "./charts.js";
import * as panels from "./panels.js";
import { $, duration, element, fill, fixed, percent, whole } from "./text.js";

const POLL_MS = 1000;
const TRENDS = {
  elbi: { title: "ELBI", format: fixed(2), least: 0.2, about: "1 - std / mean of the experts' routes. Healthy models are often far below 1." },
  router_entropy: { title: "Router entropy, nats", format: fixed(2), least: 0.3, floor: 0, about: "Mean entropy of a token's router scores." },
  overflow: { title: "Overflow", format: percent, least: 0.05, floor: 0, about: "Routes beyond an expert's capacity. If modelled, nothing was dropped." },
  unique_per_step: { title: "Unique experts", format: fixed(1), least: 4, floor: 0, about: "Experts of a layer with a route in a step." },
};

const view = { engine: null, layer: null, data: null, asked: 0, pointer: null };
const describers = new Map(); // canvas -> (x, y) -> text
let locateCell = () => null;

// The demo prints its token in the link. It is kept out of the address bar, and so out of screenshots.
function token() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    sessionStorage.token = given;
    history.replaceState(null, "", location.pathname);
  }
  return sessionStorage.token;
}

async function get(path, query = {}) {
  const asked = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const response = await fetch(`api/v1/${path}?${asked}`, { signal: AbortSignal.timeout(10000) });
  if (!response.ok) throw new Error(`${response.status} from ${path}`);
  return response.json();
}

const nameOf = (engine) => `${engine.model} on ${engine.engine}`;

async function refresh() {
  const asked = ++view.asked;
  let data;
  try {
    const status = await get("status");
    const engine = status.engines.find((own) => nameOf(own) === view.engine) ?? status.engines[0];
    const layer = engine?.layers.includes(view.layer) ? view.layer : null;
    const which = { model: engine?.model, engine: engine?.engine };
    const [heatmap, past] = engine ? await Promise.all([get("heatmap", which), get("history", { ...which, layer })]) : [];
    data = { status, engine, layer, heatmap, past };
  } catch {
    data = null;
  }
  if (asked !== view.asked) return;
  document.body.classList.toggle("offline", !data);
  if (!data) return showHealth("critical", "The agent does not answer");
  view.data = data;
  render();
}

function showHealth(tone, text) {
  $("health").className = `pill ${tone}`;
  fill($("health"), [text]);
  document.title = `${text} · moescope`;
}

function render() {
  const { status, engine, layer, heatmap, past } = view.data;
  showHealth(...panels.health(status));
  fill($("notices"), panels.notices(status, engine));
  fill($("gpus"), panels.gpus(status));
  fill($("dir"), [status.dir]);
  $("waiting").hidden = Boolean(engine);
  $("live").hidden = !engine;
  $("inject").hidden = !status.demo;
  fill($("inject"), [status.demo?.injected ? "Heal the collapse" : "Inject a collapse"]);
  if (!engine) return;

  const several = status.engines.length > 1;
  $("engines").hidden = !several;
  fill($("engines"), status.engines.map((own) => element("option", { value: nameOf(own) }, nameOf(own))));
  $("engines").value = nameOf(engine);
  fill($("model"), several ? [] : [engine.model]);
  $("replay").hidden = engine.kind !== "replay";
  const checkpoint = engine.checkpoint && ` · checkpoint ${engine.checkpoint}`;
  fill($("facts"), [`${engine.layers.length} layers × ${engine.experts} experts, top-${engine.top_k}${checkpoint}`]);
  fill($("window"), [`${whole(engine.window_tokens)} tokens in the last ${status.window_seconds} s`]);
  fill($("detail-title"), [layer == null ? "Mean of all layers" : `Layer ${layer}: expert × time`]);
  $("hint").hidden = layer != null;
  $("all").hidden = $("timeline").hidden = layer == null;
  const value = (name) => (layer == null ? engine.mean[name] : engine.by_layer[name][engine.layers.indexOf(layer)]);
  fill($("signals"), panels.signals(engine, value));
  fill($("engine"), panels.engineFacts(status, engine));
  fill($("control"), panels.controller(engine.control));
  const check = engine.stale ? null : engine.check;
  $("check").hidden = !check;
  fill($("check-age"), check?.worst ? [`${duration(check.age_seconds)} ago`] : []);
  fill($("check-result"), check ? panels.check(check) : []);

  for (const [name, trend] of Object.entries(TRENDS)) {
    const [title, output, canvas] = $(name).querySelectorAll("span, output, canvas");
    const kind = name === "overflow" ? `, ${engine.overflow_kind}` : "";
    fill(title, [`${trend.title}${kind}${layer == null ? "" : ` · layer ${layer}`}`]);
    fill(output, [trend.format(value(name))]);
    const locate = drawTrend(canvas, past.ages, past.trends[name], trend.format, trend);
    describe(canvas, locate, (point) => `${trend.format(point.value)}, ${whole(point.age)} s ago`);
  }
  const marked = engine.health.verdicts.filter((verdict) => verdict.severity !== "info").reverse();
  const tones = new Map(marked.flatMap((verdict) => verdict.layers.map((own) => [own, verdict.severity])));
  locateCell = drawHeatmap($("heatmap"), heatmap, engine.by_layer.elbi, tones, layer);
  describe($("heatmap"), locateCell, ({ row, column, even }) => {
    const about = `ELBI of the layer ${fixed(2)(engine.by_layer.elbi[row])}`;
    if (column == null || !even) return `Layer ${heatmap.layers[row]}\n${even ? about : "No tokens in the window"}`;
    const routes = heatmap.counts[row][column];
    return `Layer ${heatmap.layers[row]}, expert ${column}\n${whole(routes)} routes, ${percent(routes / even / engine.experts)}, ${fixed(2)(routes / even)}× even\n${about}`;
  });
  drawLegend($("legend"));
  if (layer != null) {
    const locate = drawTimeline($("timeline"), past, engine.experts);
    describe($("timeline"), locate, ({ expert, age, share }) => `Expert ${expert}, ${age} s ago\n${share == null ? "No traffic" : `${percent(share)} of routes`}`);
  }
  showTip();
}

function describe(canvas, locate, text) {
  describers.set(canvas, (x, y) => {
    const found = locate(x, y);
    return found && text(found);
  });
}

function showTip() {
  const { target, x, y, clientX, clientY } = view.pointer ?? {}, tip = $("tip");
  const text = describers.get(target)?.(x, y);
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

function choose(layer) {
  view.layer = layer;
  refresh();
}

async function toggleFault() {
  const bearer = token() ?? prompt("Paste the token from the link that the demo printed.");
  if (!bearer) return;
  const response = await fetch("api/v1/demo", {
    method: "PUT",
    headers: { Authorization: `Bearer ${bearer}`, "Content-Type": "application/json" },
    body: JSON.stringify({ injected: !view.data.status.demo.injected }),
  });
  if (response.ok) sessionStorage.token = bearer;
  else {
    sessionStorage.removeItem("token");
    alert("The agent refused the token. Open the link that the demo printed.");
  }
  refresh();
}

for (const [id, { about }] of Object.entries(TRENDS)) {
  const heading = element("h2", { title: about }, element("span", {}), element("output", { ariaLive: "off" }));
  $("trends").append(element("section", { id, className: "card" }, heading, element("canvas", {})));
}
addEventListener("pointermove", ({ target, offsetX: x, offsetY: y, clientX, clientY }) => {
  view.pointer = { target, x, y, clientX, clientY };
  showTip();
});
document.documentElement.onpointerleave = () => {
  view.pointer = null;
  showTip();
};
$("heatmap").onclick = (event) => {
  const layer = view.data.heatmap.layers[locateCell(event.offsetX, event.offsetY)?.row];
  if (layer != null) choose(layer === view.layer ? null : layer);
};
$("heatmap").onkeydown = (event) => {
  const { layers } = view.data.heatmap, step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (event.key === "Escape") choose(null);
  if (!step) return;
  event.preventDefault();
  choose(layers[layers.indexOf(view.layer) + step] ?? view.layer ?? layers[0]);
};
$("all").onclick = () => choose(null);
$("inject").onclick = toggleFault;
$("engines").onchange = (event) => {
  view.engine = event.target.value;
  choose(null);
};
addEventListener("resize", () => view.data && !document.body.classList.contains("offline") && render());
addEventListener("hashchange", token);
token();
// A hidden tab polls less often, and still keeps the verdict in its title.
(async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, document.hidden ? 10 * POLL_MS : POLL_MS);
  }
})();
document.addEventListener("visibilitychange", refresh);
