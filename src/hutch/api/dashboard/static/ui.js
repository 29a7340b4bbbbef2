// The parts that pages are made of. Preact sets all text as text, and the page's policy forbids any other way.
import htm from "htm";
import { createContext, h } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { percent, relative, words } from "./format.js";

export const html = htm.bind(h);
export const Status = createContext(null);
export const useStatus = () => useContext(Status);

const TONES = {
  good: ["completed", "passed", "ok", "normal"],
  busy: ["running", "staging", "provisioning", "ready", "completing", "starting", "verifying", "collecting"],
  warn: ["warning", "degraded", "paused", "drained"],
  bad: ["failed", "failed_preserved", "critical", "emergency"],
};
export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";

export const Badge = ({ state }) => html`<span class="badge ${toneOf(state)}">${words(state)}</span>`;

export const Moment = ({ at }) =>
  at && html`<time datetime=${at} title=${new Date(at).toLocaleString()}>${relative(at)}</time>`;

export const Tags = ({ of }) =>
  Object.entries(of).map(([key, value]) => html`<span class="tag" title="${key}=${value}">${key}=${value}</span>`);

export const Notice = ({ tone = "bad", children }) =>
  html`<p class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}>${children}</p>`;

export const Empty = ({ title, command, children }) => html`
  <div class="empty">
    <strong>${title}</strong>
    ${children && html`<p>${children}</p>`} ${command && html`<code>${command}</code>`}
  </div>
`;

// `children` is a function of the data.
export function Loaded({ of: { data, error }, children }) {
  if (data !== undefined) return children(data);
  return error ? html`<${Notice}>${error.message}<//>` : html`<p class="empty" aria-busy="true">Loading…</p>`;
}

export const Card = ({ title, aside, children }) => html`
  <section class="card">
    ${title && html`<header><h2>${title}</h2>${aside}</header>`} ${children}
  </section>
`;

export const Facts = ({ of }) => html`
  <dl class="facts">
    ${Object.entries(of).map(([name, value]) => (value || value === 0) && html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>
`;

// `columns` go from a heading to a function of a row.
export const Table = ({ rows, columns, keyOf }) => html`
  <div class="scrolls">
    <table>
      <thead>
        <tr>${Object.keys(columns).map((name) => html`<th scope="col">${name}</th>`)}</tr>
      </thead>
      <tbody>
        ${rows.map((row) => html`<tr key=${keyOf(row)}>${Object.values(columns).map((cell) => html`<td>${cell(row)}</td>`)}</tr>`)}
      </tbody>
    </table>
  </div>
`;

export const Meter = ({ label, share, tone = share > 0.9 ? "bad" : share > 0.75 ? "warn" : "good" }) => html`
  <div class="meter ${tone}" role="meter" aria-label=${label} aria-valuenow=${Math.round(100 * Math.min(Math.max(share, 0), 1))}>
    <div style=${{ width: percent(Math.min(Math.max(share, 0), 1), 1) }}></div>
  </div>
`;

export const Tabs = ({ base, names, current }) => html`
  <nav class="tabs" aria-label="Sections">
    ${names.map((name) => html`<a href="${base}/${name}" aria-current=${name === current && "page"}>${name}</a>`)}
  </nav>
`;

export function Heading({ title, children }) {
  useEffect(() => void (document.title = `${title} · Hutch`), [title]);
  return html`<header class="heading"><h1>${title}</h1>${children}</header>`;
}

// The cursors of the pages that lead to this one.
export function usePages(...filters) {
  const key = JSON.stringify(filters);
  const [kept, keep] = useState({ key, cursors: [] });
  const cursors = kept.key === key ? kept.cursors : [];
  return { cursors, cursor: cursors.at(-1), go: (cursors) => keep({ key, cursors }) };
}

export const Pager = ({ pages: { cursors, go }, next }) =>
  (cursors.length > 0 || next != null) &&
  html`
    <footer class="pager">
      <button disabled=${!cursors.length} onClick=${() => go(cursors.slice(0, -1))}>Previous</button>
      <span>Page ${cursors.length + 1}</span>
      <button disabled=${next == null} onClick=${() => go([...cursors, next])}>Next</button>
    </footer>
  `;

export const tell = (message, tone = "good") => dispatchEvent(new CustomEvent("tell", { detail: { message, tone } }));

// A button for a request. With a `question`, it asks first. One that `reads` is for read-only tokens too.
export function Action({ act, question, reads, label, children }) {
  const [busy, setBusy] = useState(false);
  const dialog = useRef();
  const allowed = useStatus().role !== "read-only" || reads;

  async function go() {
    dialog.current?.close();
    if (busy) return;
    setBusy(true);
    await act().catch((error) => tell(error.message, "bad"));
    setBusy(false);
  }

  if (!allowed) return null;
  return html`
    <button aria-label=${label} aria-busy=${busy} onClick=${question ? () => dialog.current.showModal() : go}>
      ${children}
    </button>
    ${question &&
    html`
      <dialog ref=${dialog} aria-label=${question}>
        <p>${question}</p>
        <footer>
          <button onClick=${() => dialog.current.close()}>Go back</button>
          <button class="danger" onClick=${go}>${children}</button>
        </footer>
      </dialog>
    `}
  `;
}
