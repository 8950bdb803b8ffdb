// Requests to the public API, and keeping an answer fresh.
import { useEffect, useState } from "./vendor/hooks.js";
import { caller, changes, lostSince, queryOf, warning } from "./state.js";

const PATIENCE_MS = 8000;
const SLOWEST_MS = 10000;
const RESTS = 200; // times as long as the server worked on an answer

let distanceMs = Infinity; // the quickest answer so far, which is nearly all network

export class Refusal extends Error {}

export async function request(path, query = {}, body = undefined) {
  let response, answer;
  const started = performance.now();
  try {
    response = await fetch(`/api/v1${path}${queryOf(query)}`, {
      ...(body && { method: "POST", body: JSON.stringify(body), headers: { "content-type": "application/json" } }),
      signal: AbortSignal.timeout(body ? 4 * PATIENCE_MS : PATIENCE_MS),
    });
    answer = await response.json();
    if (response.status === 503) throw new Error(answer.message);
  } catch {
    lostSince.set(lostSince.get() ?? Date.now());
    throw new Error("the server did not answer");
  }
  lostSince.set(null);
  warning.set(decodeURIComponent(response.headers.get("rota-warning") ?? ""));
  distanceMs = Math.min(distanceMs, performance.now() - started);
  if (response.ok) return answer;
  if (response.status === 403 && path !== "/caller") identify();
  throw new Refusal(answer.message);
}

export async function identify() {
  try {
    caller.set(await request("/caller"));
  } catch (error) {
    if (error instanceof Refusal) caller.set(null);
    else setTimeout(identify, 1000);
  }
}

// Calls `look` until it gives false. A slow answer is asked for less often, and a hidden page asks for none.
export function repeat(look, everyMs) {
  let timer, stopped, busy;
  let lastMs = 0;
  async function turn() {
    clearTimeout(timer);
    if (stopped || busy) return;
    const started = performance.now();
    busy = true;
    if ((await look(() => stopped)) === false) stopped = true;
    busy = false;
    const tookMs = performance.now() - started - distanceMs;
    const pause = lostSince.get() ? 1000 : Math.min(RESTS * Math.min(tookMs, lastMs), SLOWEST_MS); // one slow answer is chance
    lastMs = tookMs;
    timer = setTimeout(() => document.hidden || turn(), Math.max(pause, everyMs));
  }
  document.addEventListener("visibilitychange", turn);
  turn();
  return () => {
    stopped = true;
    clearTimeout(timer);
    document.removeEventListener("visibilitychange", turn);
  };
}

// The latest answer, and any refusal. The last one stays while another query of the same path is on its way.
export function useLive(path, query = {}, { everyMs = 2000, body, when } = {}) {
  const [seen, see] = useState({});
  useEffect(() => {
    if (!path) return;
    return repeat(async (isStopped) => {
      try {
        const data = await request(path, query, body);
        if (!isStopped()) see({ path, data });
        return everyMs > 0;
      } catch (error) {
        if (error instanceof Refusal && !isStopped()) see({ path, error: error.message });
      }
    }, everyMs || 1000);
  }, [path, queryOf(query), JSON.stringify(body), everyMs, when, changes.use()]);
  return seen.path === path ? seen : {};
}
