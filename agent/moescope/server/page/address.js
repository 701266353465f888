// What the reader has chosen lives in the address, so that a reload or a shared link shows the same.

import { element } from "./dom.js";

const TEXTS = ["model", "engine", "show", "span"];
const NUMBERS = ["layer", "expert", "at"];
const listeners = [];

export function chosen() {
  const given = new URLSearchParams(location.hash.slice(1));
  const number = (text) => (text && Number.isFinite(+text) ? +text : null);
  return Object.fromEntries([...TEXTS.map((key) => [key, given.get(key)]), ...NUMBERS.map((key) => [key, number(given.get(key))])]);
}

export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value != null));

const addressWith = (changes) => `#${query({ ...chosen(), ...changes })}`;

// Tells no listener.
export function remember(changes) {
  const address = addressWith(changes);
  if (address !== (location.hash || "#")) history.replaceState(null, "", address);
}

export function choose(changes) {
  remember(changes);
  for (const listener of listeners) listener();
}

export function onChoice(listener) {
  listeners.push(listener);
  addEventListener("hashchange", listener);
}

// `reveal` is the id of what the link changes, if that may be out of view.
export const link = (changes, text, reveal = "") => element("a", { href: addressWith(changes), dataset: { reveal } }, text);

export const switches = (key, options, current) =>
  Object.entries(options).map(([value, text]) => Object.assign(link({ [key]: value }, text), { ariaCurrent: String(value === current) }));

addEventListener("click", ({ target }) => {
  const id = target.closest("a")?.dataset.reveal;
  if (id) document.getElementById(id).scrollIntoView();
});
