// The agent's API, and the token that writes need.

import { query, remember } from "../address.js";

const TIMEOUT_MS = 5000;
const SURVEY_TIMEOUT_MS = 30000;

class Refusal extends Error {
  constructor(status, detail) {
    super(`the answer was status ${status}${typeof detail === "string" ? `: ${detail}` : ""}`);
    this.status = status;
  }
}

async function call(path, options, timeout = TIMEOUT_MS) {
  const response = await fetch(`api/v1/${path}`, { ...options, signal: AbortSignal.timeout(timeout) });
  if (response.ok) return response.json();
  throw new Refusal(response.status, (await response.json().catch(() => null))?.detail);
}

export const get = (path, values = {}) => call(`${path}?${query(values)}`);

export const reasonOf = (error) => (error instanceof Refusal ? error.message : "the agent does not answer");

export const hasToken = () => Boolean(sessionStorage.token);

// Takes a token, or a link with one. False if no header could hold it.
export function keepToken(text) {
  const token = (new URLSearchParams(text.split("#")[1]).get("token") ?? text).trim(), usable = /^[ -~]+$/.test(token);
  if (usable) sessionStorage.token = token;
  return usable;
}

// The demo prints its token in the link. It is taken out of the address, and so out of screenshots and shared links.
export function takeTokenFromAddress() {
  if (!new URLSearchParams(location.hash.slice(1)).has("token")) return;
  keepToken(location.hash);
  remember({});
}

export async function write(method, path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  try {
    return await call(path, { method, headers, body: JSON.stringify(body) }, body ? TIMEOUT_MS : SURVEY_TIMEOUT_MS);
  } catch (error) {
    if (error.status === 401) sessionStorage.removeItem("token");
    throw error;
  }
}
