// A shell in a sandbox, over the same routes as `hutch shell`. It is hung up soon after its page is left.
import { useEffect, useRef, useState } from "preact/hooks";
import { Problem, at, call, pieces, request, sleep, withQuery } from "./api.js";
import { Action, Card, Empty, Notice, html, useStatus } from "./ui.js";

const [RESULT, ERROR, STDOUT, STDERR] = [2, 3, 6, 7];
const [HEAD, OFFSET, MOST_SENT] = [5, 8, 1 << 19];
const newId = () => crypto.getRandomValues(new Uint8Array(8)).toHex();
const waitsOut = (error) => error.mayPass || error.code === "paused";

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

// xterm.js makes style elements, which the page's policy accepts only with its nonce.
const { nonce } = document.querySelector("script[nonce]");
document.createElement = (tag, options) =>
  Object.assign(Document.prototype.createElement.call(document, tag, options), tag === "style" && { nonce });

async function* frames(reply) {
  let rest = new Uint8Array();
  for await (const piece of pieces(reply)) {
    rest = joined(rest, piece);
    for (let end; rest.length >= HEAD && rest.length >= (end = HEAD + new DataView(rest.buffer, rest.byteOffset).getUint32(1)); ) {
      yield [rest[0], rest.slice(HEAD, end)];
      rest = rest.subarray(end);
    }
  }
  throw new Problem(0, "The terminal broke off.");
}

// Returns how its process ended.
async function showOutput(screen, process, viewer, signal) {
  for (let offset = 0; ; ) {
    try {
      for await (const [kind, payload] of frames(await request(withQuery(`${process}/output`, { offset, viewer }), { signal }))) {
        const said = (kind === RESULT || kind === ERROR) && JSON.parse(new TextDecoder().decode(payload));
        if (kind === RESULT) return said;
        if (kind === ERROR) throw new Problem(said.status, said.detail, said.code);
        if (kind === STDOUT || kind === STDERR) {
          offset = Number(new DataView(payload.buffer).getBigUint64(0)) + payload.length - OFFSET;
          await new Promise((shown) => screen.write(payload.subarray(OFFSET), shown));
        }
      }
    } catch (error) {
      if (!waitsOut(error)) throw error;
      await sleep(500);
    }
  }
}

// One request at a time, each with its offset, so that no key comes twice or out of turn.
function typist(process, signal) {
  const writer = newId();
  let [unsent, offset, sending] = [new Uint8Array(), 0, false];
  return async (bytes) => {
    unsent = joined(unsent, bytes);
    if (sending) return;
    for (sending = true; unsent.length; ) {
      try {
        const body = unsent.subarray(0, MOST_SENT);
        const taken = await (await request(withQuery(`${process}/stdin`, { writer, offset }), { method: "POST", body, signal })).json();
        if (taken.closed) return;
        [unsent, offset] = [unsent.subarray(taken.offset - offset), taken.offset];
      } catch (error) {
        if (!waitsOut(error)) return;
        await sleep(500);
      }
    }
    sending = false;
  };
}

async function runShell(sandbox, element, signal) {
  const [{ Terminal: Screen }, { FitAddon }] = await Promise.all([import("xterm"), import("xterm/fit")]);
  const { fontFamily, backgroundColor: background, color: foreground } = getComputedStyle(element);
  const screen = new Screen({ fontFamily, fontSize: 13, theme: { background, foreground }, scrollback: 5000 });
  const [fitting, id, viewer] = [new FitAddon(), newId(), newId()];
  const processes = at`/sandboxes/${sandbox}/processes`;
  const resizing = new ResizeObserver(() => element.offsetParent && fitting.fit());
  signal.addEventListener("abort", () => (resizing.disconnect(), screen.dispose()));
  screen.loadAddon(fitting);
  screen.open(element);
  fitting.fit();
  screen.focus();

  const pty = () => ({ rows: screen.rows, columns: screen.cols });
  const started = call("POST", processes, { id, viewer, command: null, stdin: true, pty: pty(), env: { TERM: "xterm-256color" } });
  const send = typist(`${processes}/${id}`, signal);
  const type = (bytes) => started.then(() => send(bytes), Boolean);
  screen.onData((text) => type(new TextEncoder().encode(text)));
  screen.onBinary((text) => type(Uint8Array.from(text, (character) => character.charCodeAt(0))));
  screen.attachCustomKeyEventHandler((event) => {
    if (event.key !== "F6") return true;
    event.preventDefault();
    document.querySelector(".tabs [aria-current=page]").focus();
    return false;
  });
  await started;
  screen.onResize(() => call("PUT", `${processes}/${id}/size`, pty()).catch(Boolean));
  resizing.observe(element);
  return showOutput(screen, `${processes}/${id}`, viewer, signal);
}

export function Terminal({ sandbox }) {
  const [shells, setShells] = useState(0);
  const [end, setEnd] = useState(null);
  const element = useRef();
  const readsOnly = useStatus().role === "read-only";

  useEffect(() => {
    const leaving = new AbortController();
    if (shells) {
      const ended = (message) => leaving.signal.aborted || setEnd(message);
      runShell(sandbox.id, element.current, leaving.signal).then(
        (process) => ended(`The shell ended with exit code ${process.exit_code}.`),
        (error) => ended(error.code === "rewound" ? "The sandbox was rewound, which ended this shell." : error.message),
      );
    }
    return () => leaving.abort();
  }, [shells]);

  const open = html`<${Action} act=${async () => (setEnd(null), setShells(shells + 1))}>Open a shell<//>`;
  if (readsOnly) return html`<${Card}><${Empty} title="A read-only token cannot open a terminal" /><//>`;
  if (!shells) return html`<${Card}><${Empty} title="A shell as ${sandbox.user}, in ${sandbox.workdir}">${open}<//><//>`;
  return html`
    <${Card} title="Terminal" aside=${end ? open : html`<span class="muted">F6 takes the keyboard out of it</span>`}>
      ${end && html`<${Notice} tone="warn">${end}<//>`}
      <div class="screen"><div ref=${element}></div></div>
    <//>
  `;
}
