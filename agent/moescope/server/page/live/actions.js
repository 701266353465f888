// The form for the token, and the demo's buttons.

import { $, fill } from "../dom.js";
import { hasToken, keepToken, reasonOf, write } from "./api.js";

const FAULTS = { collapse: ["Inject a collapse", "Heal the collapse"], expert: ["Break one expert", "Heal the expert"] };
const REFUSED = "The agent refused the token. It makes a new one whenever it starts.";

const buttons = [...document.querySelectorAll("[data-fault]")];
let injected = null;

export const showProblem = (error) =>
  fill($("action-problem"), error && (error.status === 401 ? REFUSED : `Nothing was changed: ${reasonOf(error)}.`));

export function drawActions({ demo, has_peers: hasPeers }) {
  injected = demo?.injected ? demo.kind : null;
  const needsToken = Boolean(demo || hasPeers) && !hasToken();
  $("actions").hidden = !demo && !needsToken;
  $("demo").hidden = !demo;
  $("token-form").hidden = !needsToken;
  fill($("token-label"), demo ? "To use these, paste the link that the demo printed:" : "To see the peers, paste the agent's token:");
  for (const button of buttons) {
    fill(button, FAULTS[button.dataset.fault][+(injected === button.dataset.fault)]);
    button.disabled = needsToken;
  }
}

export function onAction(listener) {
  for (const button of buttons) {
    const kind = button.dataset.fault;
    button.onclick = () => write("PUT", "demo", { kind, injected: injected !== kind }).then(() => showProblem(null), showProblem).then(listener);
  }
  $("token-form").onsubmit = (event) => {
    event.preventDefault();
    fill($("action-problem"), !keepToken($("token").value) && "That is neither a token nor a link with one.");
    $("token").value = "";
    listener();
  };
}
