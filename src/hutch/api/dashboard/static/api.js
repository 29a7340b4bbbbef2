// Requests to the daemon, and data that keeps itself fresh.
import { useCallback, useEffect, useState } from "preact/hooks";

const SESSION = "hutch-session";

export class Problem extends Error {
  constructor(status, detail, code) {
    super(detail);
    Object.assign(this, { status, code });
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status === 503;
  }
}

export const isSignedIn = () => localStorage.getItem(SESSION) !== null;

export function signOut(why = "") {
  localStorage.removeItem(SESSION);
  dispatchEvent(new CustomEvent("signed-out", { detail: why }));
}

export async function signInWithTicket(ticket) {
  const reply = await send("dashboard/sessions", { method: "POST", json: { ticket }, token: null });
  localStorage.setItem(SESSION, (await reply.json()).token);
}

export async function signInWithToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Problem(401, "That is not a token. Copy it again.");
  const reply = await send("api/v1/dashboard/tickets", { method: "POST", token });
  await signInWithTicket((await reply.json()).ticket);
}

// Bytes of a file's name that are not UTF-8 come as lone surrogates, and go back as the bytes that they were.
export const escaped = (text) =>
  String(text).replace(/([\udc80-\udcff])|[^\udc80-\udcff]+/gu, (part, byte) =>
    byte ? `%${(byte.charCodeAt(0) - 0xdc00).toString(16)}` : encodeURIComponent(part.toWellFormed()),
  );

// A tag for paths, which escapes each value that goes into one.
export const at = (parts, ...values) => String.raw({ raw: parts }, ...values.map(escaped));

export function withQuery(path, query) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value == null || value === "" ? [] : `${name}=${escaped(value)}`)),
  );
  return pairs.length ? `${path}?${pairs.join("&")}` : path;
}

export const request = (path, options) => send(`api/v1${path}`, options);

export async function call(method, path, json) {
  const reply = await request(path, { method, json });
  return reply.status === 204 ? null : reply.json();
}

async function send(url, { json, token = localStorage.getItem(SESSION), ...options } = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (json !== undefined) {
    headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  const reply = await fetch(url, { ...options, headers, cache: "no-store" }).catch((error) => {
    throw error.name === "AbortError" ? error : new Problem(0, "The daemon does not answer.");
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({ detail: `The answer was ${reply.status}.` }));
  if (reply.status === 401 && token && token === localStorage.getItem(SESSION)) signOut("Your session has ended.");
  throw new Problem(reply.status, problem.detail, problem.code);
}

export async function* pieces(reply) {
  const reader = reply.body.getReader();
  try {
    for (let next; !(next = await reader.read()).done; ) yield next.value;
  } catch (error) {
    throw error.name === "AbortError" ? error : new Problem(0, "The connection to the daemon broke.");
  } finally {
    reader.cancel().catch(() => {});
  }
}

export async function readStart(path, most, signal) {
  const start = [];
  let size = 0;
  for await (const piece of pieces(await request(path, { signal }))) {
    start.push(piece);
    if ((size += piece.length) > most) break;
  }
  return { text: await new Blob(start).slice(0, most).text(), cut: size > most };
}

export async function download(path, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await request(path)).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

const fetchJson = async (path, signal) => (await request(path, { signal })).json();

// Asks again `every` so many milliseconds. A stream for each would use up a browser's six connections to a host.
export function useLive(path, every = 0, load = fetchJson) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    const leaving = new AbortController();
    const { signal } = leaving;
    (async () => {
      while (path && !signal.aborted) {
        try {
          const data = await load(path, signal);
          if (!signal.aborted) setState({ path, data });
          if (!every) return;
        } catch (error) {
          if (signal.aborted) return;
          setState((before) => ({ path, error, data: error.mayPass && before.path === path ? before.data : undefined }));
          if (!every && !error.mayPass) return;
        }
        await sleep(every || 2000);
        await untilVisible();
      }
    })();
    return () => leaving.abort();
  }, [path, every, round]);
  const refresh = useCallback(() => setRound((number) => number + 1), []);
  return { ...(state.path === path ? state : {}), refresh };
}
