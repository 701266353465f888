// The panels that are only text: the engine, the controller, the GPUs, and the wait for a first engine.

import { definitions, element, muted, pill, prose, table } from "../dom.js";
import { duration, fixed, gibibytes, milliseconds, percent, whole, words } from "../text.js";

const quoted = (path) => (/^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`);

export function waiting({ dir }) {
  const command = (text) => element("p", {}, element("code", {}, text)), folder = quoted(dir);
  return [
    element("h2", {}, "Waiting for an engine"),
    element("p", {}, "Nothing has published to this agent yet. Start the engine with its folder:"),
    command(`MOESCOPE_DIR=${folder} vllm serve MODEL`),
    element("p", {}, "Or replay a trace into it:"),
    command(`moescope replay TRACE --dir ${folder}`),
    element("p", {}, "If the engine is running already, this finds the cause:"),
    command(`moescope doctor --dir ${folder}`),
  ];
}

export function engineFacts(status, engine) {
  const phases = Object.entries(engine.tokens_per_second).filter(([, rate]) => rate);
  const { routed, active, flops } = engine.activation_ratios, baseline = engine.health.baseline;
  const memory = engine.ranks.reduce((sum, rank) => sum + (rank.process?.resident_bytes ?? 0), 0);
  return definitions([
    ["Source", `${engine.kind} ${engine.version}`],
    engine.checkpoint && ["Checkpoint", engine.checkpoint],
    ["Ranks", `${engine.ranks.length}${memory ? `, ${gibibytes(memory)} resident` : ""}`],
    ...phases.map(([phase, rate]) => {
      const p95 = engine.step_p95_seconds[phase];
      return [`Steps, ${phase}`, `${whole(rate)} tokens/s${p95 == null ? "" : `, P95 ${milliseconds(p95)}`}`];
    }),
    routed && ["A token uses", `${percent(routed)} of the model in its experts, ${percent(active)} in all, ${percent(flops)} by FLOPs`],
    engine.balancedness != null && ["Mean GPU's load over the busiest's", fixed(3)(engine.balancedness)],
    engine.balancedness != null && ["Routes by GPU", engine.device_shares.map(percent).join(" ")],
    ["Baseline", `${baseline.state}, ${whole(baseline.tokens)} tokens, ${status.profile} profile`],
  ]);
}

export function controller(control) {
  const mode = control.frozen ? "Frozen: nothing is automatic." : `Automatic: ${words(control.auto.join(", ")) || "nothing"}.`;
  const line = (tone, label, ...text) => element("p", {}, pill(tone, label), " ", text);
  return [
    muted(`${mode}${control.in_force.length ? "" : " No change is in force."} Past actions are in the timeline.`),
    control.pending && line("", "pending", prose(control.pending)),
    control.in_force.map(({ text, source, expires_in: left }) =>
      line("info", source, text, left != null && source !== "automatic" && `, for another ${duration(left)}`)),
    control.recommendations.map(({ text, command }) => line("warning", "recommended", prose(text), " ", command && element("code", {}, command))),
  ];
}

function gpuState({ up, throttled }) {
  if (up === false) return pill("critical", "down");
  if (throttled?.length) return pill("warning", throttled.map(words).join(", "));
  return up ? pill("ok", "up") : pill("", "unknown");
}

export function gpus(status) {
  if (!status.gpus.length) return muted(prose(status.gpu_problem ?? "None found."));
  const bar = (value, text = percent(value)) => (value == null ? "–" : [element("meter", { value, ariaLabel: text }), text]);
  const rows = status.gpus.map((gpu) => [
    `${gpu.index ?? "?"}: ${gpu.name ?? gpu.uuid}`,
    gpuState(gpu),
    bar(gpu.utilisation),
    bar(gpu.memory_total ? gpu.memory_used / gpu.memory_total : null, `${gibibytes(gpu.memory_used)} of ${gibibytes(gpu.memory_total)}`),
    gpu.power == null ? "–" : `${whole(gpu.power)} W`,
    gpu.temperature == null ? "–" : `${whole(gpu.temperature)} °C`,
    bar(gpu.pcie),
    bar(gpu.nvlink),
  ]);
  return table(["GPU", "State", "Utilisation", "Memory", "Power", "Temperature", "PCIe", "NVLink"], rows);
}
