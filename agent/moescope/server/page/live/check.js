// The latest check: its verdict, the loss beside the reference, what it blames, and the error by layer.

import { link } from "../address.js";
import { plot } from "../charts.js";
import { $, element, fill, muted, pill, prose, table } from "../dom.js";
import { clock, fixed, numbers, percent } from "../text.js";

const TONES = { same: "ok", changed: "info", unknown: "", suspect: "warning", broken: "critical" };
const ABOUT = "How far each layer's router is from the reference. Faulty experts show from the next layer on.";
const LEAST_ERROR = 0.05;
const loss = fixed(3);

export function drawCheck(check, now) {
  $("check").hidden = !check;
  if (!check) return;
  const { worst, replicas, problem, remedy, failed, note } = check;
  const rows = replicas.map((own) => [String(own.replica), pill(TONES[own.verdict], own.verdict), loss(own.loss)]);
  fill($("check-age"), worst && `at ${clock(now - check.age_seconds)}`);
  fill(
    $("check-result"),
    worst && result(worst),
    rows.length > 1 && table(["Replica", "Verdict", "Loss"], rows),
    !worst && !problem && muted("The first check has not ended yet."),
    problem && element("p", {}, pill(failed ? "warning" : "", "not running"), " ", prose(problem)),
    remedy && muted(prose(remedy)),
    note && muted(note),
  );
  $("check-errors").hidden = !worst?.errors.some((error) => error != null);
  if ($("check-errors").hidden) return;
  const { layers, errors, layer, verdict } = worst;
  plot($("check-errors"), {
    xs: layers.slice(0, errors.length), ys: errors, bars: true, least: LEAST_ERROR, height: 120,
    about: `${ABOUT}${layer == null ? "" : " The blamed layer is shaded."}`,
    range: [layers[0] - 0.5, layers.at(-1) + 0.5],
    bands: layer == null ? [] : [[layer - 0.5, layer + 0.5, TONES[verdict]]],
    xText: String, yText: percent, describe: (x, y) => `Layer ${x}: an error of ${percent(y)}`,
  });
}

function result({ verdict, summary, layer, experts, loss: own, reference_loss: reference }) {
  const blamed = layer != null && `layer ${layer}${experts.length ? `, ${numbers("expert", experts.toSorted((one, other) => one - other))}` : ""}`;
  const beside = reference == null ? "" : `, reference ${loss(reference)}`;
  const losses = own == null ? "The loss is not known." : `Loss ${loss(own)} nats a token${beside}.`;
  const place = blamed && [" It blames ", link({ layer, expert: experts[0], at: null }, blamed, "map"), "."];
  return [element("p", {}, pill(TONES[verdict], verdict), ` ${losses}`, place), muted(prose(summary))];
}
