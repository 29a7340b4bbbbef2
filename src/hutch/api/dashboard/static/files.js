import { useState } from "preact/hooks";
import { at, call, download, readStart, useLive, withQuery } from "./api.js";
import { size } from "./format.js";
import { Action, Card, Empty, Loaded, Moment, Notice, Pager, Table, html, tell, usePages } from "./ui.js";

const MOST_SHOWN = 256 << 10;

export function Files({ sandbox }) {
  const base = at`/sandboxes/${sandbox.id}/files`;
  const [{ path, isFile }, setPlace] = useState({ path: sandbox.workdir });
  const content = withQuery(`${base}/content`, { path });
  const names = path.split("/").filter(Boolean);

  async function open(entry) {
    const { type } = entry.type === "symlink" ? await call("GET", withQuery(`${base}/stat`, { path: entry.path, follow: true })) : entry;
    type === "other" ? tell("That is a socket, a pipe or a device.", "warn") : setPlace({ path: entry.path, isFile: type === "file" });
  }

  const crumb = (name, depth) =>
    depth === names.length
      ? html`<strong aria-current="location">${name}</strong>`
      : html`<button class="link" onClick=${() => setPlace({ path: `/${names.slice(0, depth).join("/")}` })}>${name}</button>`;
  return html`
    <${Card}>
      <header>
        <nav class="crumbs mono" aria-label="Path">${["/", ...names].map(crumb)}</nav>
        ${isFile && html`<${Action} reads act=${() => download(content, names.at(-1))}>Download<//>`}
      </header>
      ${isFile
        ? html`<${Content} url=${content} />`
        : html`<${Listing} base=${base} path=${path} open=${(entry) => open(entry).catch((error) => tell(`${entry.name}: ${error.message}`, "bad"))} />`}
    <//>
  `;
}

function Listing({ base, path, open }) {
  const pages = usePages(path);
  const live = useLive(withQuery(`${base}/list`, { path, cursor: pages.cursor }));
  const columns = {
    Name: (entry) => html`
      <button class="link mono" onClick=${() => open(entry)}>${entry.name}${entry.type === "directory" && "/"}</button>
      ${entry.target && html` <span class="muted mono">→ ${entry.target}</span>`}
    `,
    Size: (entry) => entry.type === "file" && size(entry.size),
    Mode: (entry) => html`<span class="mono muted">${entry.mode.toString(8)}</span>`,
    Changed: (entry) => html`<${Moment} at=${new Date(1000 * entry.mtime).toJSON()} />`,
  };
  const list = ({ entries, next_cursor }) => html`
    ${entries.length ? html`<${Table} rows=${entries} keyOf=${(entry) => entry.name} columns=${columns} />` : html`<${Empty} title="This directory is empty" />`}
    <${Pager} pages=${pages} next=${next_cursor} />
    <footer class="pager"><button onClick=${live.refresh}>Refresh</button></footer>
  `;
  return html`<${Loaded} of=${live}>${list}<//>`;
}

function Content({ url }) {
  function show({ text, cut }) {
    if (!text || text.includes("\0")) return html`<${Empty} title=${text ? "This file is not text" : "This file is empty"} />`;
    return html`
      <div class="log" tabindex="0" role="document" aria-label="The file's text">${text}</div>
      ${cut && html`<${Notice} tone="warn">This is its first ${size(MOST_SHOWN)}.<//>`}
    `;
  }
  return html`<${Loaded} of=${useLive(url, 0, (path, signal) => readStart(path, MOST_SHOWN, signal))}>${show}<//>`;
}
