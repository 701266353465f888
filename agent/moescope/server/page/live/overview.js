// This agent's engines and its peers' in one table, the worst on top.

import { link, query } from "../address.js";
import { $, element, fill, pill, table } from "../dom.js";
import { clock, whole, words } from "../text.js";
import { hasToken, reasonOf, write } from "./api.js";
import { tally, toneOf, worstFirst } from "./status.js";

const SURVEY_SECONDS = 30; // A survey asks every peer.

const peers = { rows: [], note: "", askedAt: -Infinity };

// Resolves to whether it has asked. It throws only if the token was refused.
export async function surveyIfDue(status) {
  const now = Date.now() / 1000;
  if (!status.has_peers || !hasToken() || document.hidden || now - peers.askedAt < SURVEY_SECONDS) return false;
  peers.askedAt = now;
  try {
    Object.assign(peers, { rows: rowsOf(await write("POST", "fleet/survey")), note: `Peers as of ${clock(now)}.` });
  } catch (error) {
    Object.assign(peers, { rows: [], note: `The peers could not be asked: ${reasonOf(error)}.` });
    if (error.status === 401) {
      peers.askedAt = -Infinity;
      throw error;
    }
  }
  return true;
}

function rowsOf({ cards, unreachable }) {
  const address = (url) => url.replace("http://", "");
  const rows = Object.entries(cards).slice(1).flatMap(([url, { host, engines }]) => {
    const running = engines.filter((engine) => engine.running), place = `${host} (${address(url)})`;
    if (!engines.length) return [{ status: "no_engine", place }];
    // An engine that has ended does not speak for the one that replaced it.
    return (running.length ? running : engines.slice(0, 1)).map(({ model, engine, status, conditions, check, tokens_per_second }) => {
      const href = `http://${address(url)}/#${query({ model, engine })}`;
      return { status, name: `${model} on ${engine}`, href, place, found: conditions.map(words).join(", "), check, rate: tokens_per_second };
    });
  });
  return [...rows, ...Object.entries(unreachable).map(([url, why]) => ({ status: "unreachable", place: address(url), found: why }))];
}

export function drawOverview(status, shown) {
  const own = status.engines.map((each) => {
    const { model, engine } = each, name = `${model} on ${engine}`;
    return {
      status: each.status,
      name: each === shown ? [element("strong", {}, name), " (shown below)"] : link({ model, engine, layer: null, expert: null, at: null }, name),
      place: "this agent",
      found: each.health.verdicts.filter((verdict) => verdict.severity !== "info").map((verdict) => words(verdict.condition)).join(", "),
      check: each.check?.worst?.verdict,
      rate: each.stale ? null : Object.values(each.tokens_per_second).reduce((sum, rate) => sum + rate, 0),
    };
  });
  const rows = worstFirst([...own, ...peers.rows]).map((row) => [
    pill(toneOf(row.status), words(row.status)),
    row.href ? element("a", { href: row.href }, row.name) : row.name ?? "–",
    row.place, row.found || "–", row.check ?? "–", whole(row.rate),
  ]);
  $("overview").hidden = own.length < 2 && !status.has_peers;
  fill($("engines"), table(["Status", "Engine", "Where", "Conditions", "Check", "Tokens/s"], rows));
  fill($("overview-note"), status.has_peers && (hasToken() ? peers.note : "Peers are shown once the agent's token is given."));
  $("peers").hidden = !peers.rows.length;
  fill($("peers"), peers.rows.length > 0 && pill(toneOf(worstFirst(peers.rows)[0].status), `Peers: ${tally(peers.rows)}`));
}
