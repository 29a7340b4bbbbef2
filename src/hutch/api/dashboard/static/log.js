// The end of a task's log, followed as it grows. However long the log is, the page holds only so much of it.
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Problem, at, pieces, request, sleep, untilVisible, withQuery } from "./api.js";
import { clock } from "./format.js";
import { Card, Empty, Notice, html } from "./ui.js";

const FIRST_TAIL = 128 << 10;
const LONGEST_TAIL = 2 << 20;
const BLOCK = 8 << 10;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|[\x00-\x08\x0b-\x1f\x7f]/g;

// Blocks of text of one kind, of which the oldest make room for the newest.
class Excerpt {
  constructor(room) {
    Object.assign(this, { room, blocks: [], size: 0, count: 0, cut: false, decoders: {} });
  }

  add({ stream, attempt, label, occurred_at, text, base64 }) {
    const decoder = (this.decoders[`${stream} ${attempt}`] ??= new TextDecoder());
    text ??= decoder.decode(Uint8Array.fromBase64(base64), { stream: true });
    text = stream === "event" ? `${clock(occurred_at)} ${label}: ${text}` : text;
    const last = this.blocks.at(-1);
    const follows = stream !== "event" && last?.stream === stream && last.attempt === attempt;
    if (follows && (last.text.length < BLOCK || (!last.text.endsWith("\n") && last.text.length < 8 * BLOCK))) {
      last.text += text;
    } else {
      this.blocks.push({ key: this.count++, stream, attempt, text });
    }
    for (this.size += text.length; this.size > this.room && this.blocks.length > 1; this.cut = true) {
      this.size -= this.blocks.shift().text.length;
    }
  }
}

async function* events(reply) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const piece of pieces(reply)) {
    const whole = (rest + decoder.decode(piece, { stream: true })).split("\n\n");
    rest = whole.pop();
    yield whole.map((event) => Object.fromEntries(event.split("\n").map((line) => line.split(/: (.*)/s, 2))));
  }
  throw new Problem(0, "The log broke off.");
}

async function follow(path, query, show, leaving) {
  let excerpt, cursor, landed, jumpsHelp;
  while (!leaving.aborted) {
    await untilVisible();
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { once: true, signal: hidden.signal });
    try {
      const reply = await request(withQuery(path, { ...query, cursor }), { signal: AbortSignal.any([leaving, hidden.signal]) });
      if (!cursor) {
        excerpt = new Excerpt(query.tail);
        jumpsHelp = landed !== reply.headers.get("Hutch-Cursor");
        landed = reply.headers.get("Hutch-Cursor");
        excerpt.cut = landed !== "0";
      }
      // Where it was when it last had to wait for more.
      let level = Number(reply.headers.get("Hutch-Cursor"));
      let lastRead = performance.now();
      for await (const batch of events(reply)) {
        if (performance.now() - lastRead > 200 && cursor) level = cursor;
        for (const event of batch) {
          if (event.event === "end") return show({ excerpt, ended: true });
          if (event.id) excerpt.add(JSON.parse(event.data));
          cursor = Number(event.id ?? cursor ?? 0);
        }
        show({ excerpt });
        lastRead = performance.now();
        if (jumpsHelp && cursor - level > 8 * query.tail) break;
      }
      cursor = undefined; // It is far behind, and jumps to the end.
      await sleep(250);
    } catch (error) {
      if (error.name === "AbortError") continue;
      if (!error.mayPass) return show({ error });
      await sleep(1000);
    } finally {
      hidden.abort();
    }
  }
}

export function Log({ task }) {
  const [tail, setTail] = useState(FIRST_TAIL);
  const [attempt, setAttempt] = useState("");
  const [{ excerpt, ended, error }, setState] = useState({});
  const [following, setFollowing] = useState(true);
  const view = useRef();
  // Each time that a task which has ended is asked to collect again, its log goes on.
  const collections = task.stages.filter((stage, place) => task.stages[place - 1]?.state === "failed_preserved").length;
  const several = task.attempts.length > 1;

  useEffect(() => {
    const leaving = new AbortController();
    let latest, timer;
    function show(state) {
      latest = state;
      timer ??= setTimeout(() => ((timer = undefined), leaving.signal.aborted || setState(latest)), 60);
    }
    follow(at`/tasks/${task.id}/logs`, { follow: true, tail, attempt }, show, leaving.signal);
    return () => leaving.abort();
  }, [task.id, tail, attempt, collections]);

  useLayoutEffect(() => {
    if (following && view.current) view.current.scrollTop = view.current.scrollHeight;
  });

  function scrolled({ target }) {
    setFollowing(target.scrollHeight - target.scrollTop - target.clientHeight < 40);
  }

  const block = (each) => html`
    <div key=${each.key} class=${each.stream} data-attempt=${several && !attempt ? each.attempt : null}>${each.text.replace(/\r(?=[^\r\n])/g, "\n").replace(ESCAPES, "")}</div>
  `;
  const controls = html`
    <div class="actions">
      ${excerpt?.cut && html`<span class="muted">This is its end. <code>hutch task logs ${task.id}</code> prints it all.</span>`}
      ${excerpt?.cut && tail < LONGEST_TAIL && html`<button onClick=${() => setTail(4 * tail)}>Show more</button>`}
      ${several &&
      html`<select aria-label="Attempt" value=${attempt} onChange=${(event) => setAttempt(event.target.value)}>
        <option value="">All attempts</option>
        ${task.attempts.map(({ number }) => html`<option value=${number}>Attempt ${number}</option>`)}
      </select>`}
      ${!ended && html`<label><input type="checkbox" checked=${following} onChange=${(event) => setFollowing(event.target.checked)} /> Follow</label>`}
    </div>
  `;
  if (error) return html`<${Notice} tone="warn">${error.message}<//>`;
  return html`
    <${Card} title="Output and events" aside=${controls}>
      ${excerpt?.blocks.length
        ? html`<div class="log" ref=${view} onScroll=${scrolled} tabindex="0" role="log" aria-live="off" aria-label="Log">${excerpt.blocks.map(block)}</div>`
        : html`<${Empty} title=${excerpt ? "Nothing has been written yet" : "Loading…"} />`}
    <//>
  `;
}
