// The parts of the page that are text.

import { definitions, duration, element, fixed, gibibytes, percent, table, whole, words } from "./text.js";

const STATUS_TONES = { critical: "critical", stalled: "critical", gone: "warning", warning: "warning", unseen: "warning", paused: "warning", partly_seen: "info", healthy: "ok" };

// The agent's status, which is the worst of its engines'.
export function health({ status, engines }) {
  const worst = engines.find((engine) => engine.status === status)?.health.verdicts.find((verdict) => verdict.severity === status);
  const text = worst ? `${status}: ${words(worst.condition)}` : words(status).replace(/^./, (first) => first.toUpperCase());
  return [STATUS_TONES[status] ?? "", text];
}

const CHECK_TONES = { same: "ok", changed: "info", unknown: "", suspect: "warning", broken: "critical" };

export function check({ replicas, problem, failed, note }) {
  const rows = replicas.map((own) => [
    String(own.replica),
    element("span", { className: `pill ${CHECK_TONES[own.verdict]}` }, own.verdict),
    fixed(3)(own.loss),
    fixed(3)(own.reference_loss),
    own.summary,
  ]);
  const first = replicas.length > 1 ? 0 : 1; // One replica needs no number.
  const headings = ["Replica", "Verdict", "Loss", "Reference", "Summary"];
  return [
    rows.length && table(headings.slice(first), rows.map((cells) => cells.slice(first))),
    !rows.length && !problem && element("p", { className: "muted" }, "The first check has not ended yet."),
    problem && element("p", {}, element("span", { className: `pill ${failed ? "warning" : ""}` }, "not running"), ` ${problem}`),
    note && element("p", { className: "muted" }, note),
  ].filter(Boolean);
}

export function notices(status, engine) {
  const found = status.problems.map((problem) => ["warning", "agent", problem]);
  for (const note of status.notes) found.push(["info", "agent", note]);
  for (const rank of engine?.ranks ?? []) {
    if (rank.note) found.push(["info", "demo", rank.note]);
    if (rank.error) found.push(["warning", `rank ${rank.rank}`, `Recording has stopped: ${rank.error}`]);
    if (rank.unseen) found.push(["warning", "coverage", `Layers ${rank.unseen.layers.join(", ")} are not seen.`, rank.unseen.remedy]);
  }
  for (const note of engine?.hook_notes ?? []) found.push(["info", "hook", note]);
  for (const own of status.engines) {
    const tone = STATUS_TONES[own.status], explained = own === engine && own.status === tone;
    if (tone && tone !== "ok" && !explained) found.push([tone, words(own.status), `${own.model}: ${own.status_text}`]);
  }
  if (engine?.stale) found.push(["warning", "engine", `Nothing heard for ${duration(engine.age_seconds)}.`]);
  if (engine?.partial) found.push(["info", "partial view", "Other ranks of this engine publish to other agents."]);
  for (const v of engine?.health.verdicts ?? []) found.push([v.severity, words(v.condition), `${v.summary} It began at about ${new Date(v.since * 1000).toLocaleTimeString()}.`, v.advice]);
  for (const note of engine?.health.baseline.notes ?? []) found.push(["info", "baseline", note]);
  const order = ["critical", "warning", "info"];
  found.sort(([one], [other]) => order.indexOf(one) - order.indexOf(other));
  return found.map(([tone, title, text, advice]) =>
    element("div", { className: `card ${tone}` }, element("strong", {}, title), text, advice && element("p", { className: "muted" }, advice)),
  );
}

export function signals(engine, value) {
  const optional = (name, title, format) => value(name) != null && [title, format(value(name))];
  return definitions([
    ["ELBI", fixed(3)(value("elbi"))],
    ["Spread", fixed(3)(value("spread"))],
    ["Hottest expert / mean", fixed(2)(value("peak_to_mean"))],
    ["Router entropy, nats", fixed(3)(value("router_entropy"))],
    ["Load entropy, nats", fixed(3)(value("load_entropy"))],
    [`Overflow, ${engine.overflow_kind}`, percent(value("overflow"))],
    ["Unique experts a step", fixed(1)(value("unique_per_step"))],
    ["Unique experts in the window", fixed(1)(value("unique_per_window"))],
    optional("nonfinite", "Non-finite logits", percent),
    optional("device_elbi", "Device ELBI", fixed(3)),
    optional("cross_device", "Cross-device share", percent),
    optional("cache_miss", "Cache misses", percent),
    optional("coverage", "Coverage", percent),
  ]);
}

export function engineFacts(status, engine) {
  const phases = Object.entries(engine.tokens_per_second).filter(([, rate]) => rate);
  const { routed, active, flops } = engine.activation_ratios, baseline = engine.health.baseline;
  const memory = engine.ranks.reduce((sum, rank) => sum + (rank.process?.resident_bytes ?? 0), 0);
  return definitions([
    ["Source", `${engine.kind} ${engine.version}`],
    ["Ranks", `${engine.ranks.length}${memory ? `, ${gibibytes(memory)} resident` : ""}`],
    ...phases.map(([phase, rate]) => {
      const p95 = engine.step_p95_seconds[phase];
      return [`Steps, ${phase}`, `${whole(rate)} tokens/s${p95 == null ? "" : `, P95 ${duration(p95)}`}`];
    }),
    routed && ["Activation: routed, active, FLOPs", [routed, active, flops].map(percent).join(", ")],
    engine.balancedness != null && ["Balancedness of GPUs", fixed(3)(engine.balancedness)],
    engine.balancedness != null && ["Routes by GPU", engine.device_shares.map(percent).join(" ")],
    ["Baseline", `${baseline.state}, ${whole(baseline.tokens)} tokens, ${status.profile} profile`],
  ]);
}

export function controller(control) {
  const mode = control.frozen ? "Frozen: nothing is automatic." : `Automatic: ${words(control.auto.join(", ")) || "nothing"}.`;
  const inForce = control.in_force.map(({ text, source, expires_in: left }) => {
    const ends = left != null && source !== "automatic" ? `, for another ${duration(left)}` : "";
    return element("p", {}, element("span", { className: "pill info" }, source), ` ${text}${ends}`);
  });
  const advice = control.recommendations.map(({ text, command }) =>
    element("p", {}, element("span", { className: "pill warning" }, "recommended"), ` ${text} `, command && element("code", {}, command)),
  );
  const entries = control.journal.slice(0, 6).map((entry) => [
    new Date(1000 * entry.time).toLocaleTimeString(), entry.source, words(entry.outcome), entry.text,
  ]);
  return [
    element("p", { className: "muted" }, `${mode}${inForce.length ? "" : " No change is in force."}`),
    control.pending && element("p", {}, element("span", { className: "pill" }, "pending"), ` ${control.pending}`),
    ...inForce,
    ...advice,
    entries.length && table(["Time", "By", "Outcome", "Action"], entries),
  ].filter(Boolean);
}

export function gpus(status) {
  if (!status.gpus.length) return [element("p", { className: "muted" }, status.gpu_problem ?? "None found.")];
  const bar = (value, text = percent(value)) => (value == null ? "–" : [element("meter", { value }), text]);
  const state = (gpu) =>
    gpu.up === false ? ["critical", "down"] : gpu.throttled?.length ? ["warning", gpu.throttled.map(words).join(", ")] : gpu.up ? ["ok", "up"] : ["", "unknown"];
  const rows = status.gpus.map((gpu) => [
    `${gpu.index ?? "?"}: ${gpu.name ?? gpu.uuid}`,
    element("span", { className: `pill ${state(gpu)[0]}` }, state(gpu)[1]),
    bar(gpu.utilisation),
    bar(gpu.memory_total ? gpu.memory_used / gpu.memory_total : null, `${gibibytes(gpu.memory_used)} of ${gibibytes(gpu.memory_total)}`),
    gpu.power == null ? "–" : `${whole(gpu.power)} W`,
    gpu.temperature == null ? "–" : `${whole(gpu.temperature)} °C`,
    bar(gpu.pcie),
    bar(gpu.nvlink),
  ]);
  return [table(["GPU", "State", "Utilisation", "Memory", "Power", "Temperature", "PCIe", "NVLink"], rows)];
}
