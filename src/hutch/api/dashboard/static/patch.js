import { useMemo, useState } from "preact/hooks";
import { at, download, readStart, useLive, withQuery } from "./api.js";
import { size } from "./format.js";
import { Action, Card, Empty, Loaded, Notice, html } from "./ui.js";

const MOST_READ = 2 << 20;
const MOST_FILES = 500;
const LINES_OPEN = 2000;
const LINES_AT_ONCE = 2000;
const KINDS = { "+": "added", "-": "removed", " ": "same" };

const ESCAPED = { a: "\x07", b: "\b", t: "\t", n: "\n", v: "\v", f: "\f", r: "\r" };

// Git quotes an unusual name as C does, with each byte beyond ASCII in octal.
function unquoted(name) {
  const byte = (_, code) => (code.length === 3 ? String.fromCharCode(parseInt(code, 8)) : (ESCAPED[code] ?? code));
  const bytes = () => Uint8Array.from(name.slice(1, -1).replace(/\\([0-7]{3}|.)/g, byte), (each) => each.charCodeAt(0));
  return name.startsWith('"') ? new TextDecoder().decode(bytes()) : name;
}

function parse(text) {
  const files = [];
  let file, before, after;
  for (const line of text.split("\n")) {
    const hunk = line.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (line.startsWith("diff --git ")) {
      const names = line.slice(11);
      files.push((file = { name: unquoted(names.slice(Math.ceil(names.length / 2))).slice(2), lines: [], added: 0, removed: 0 }));
    } else if (!file || file.note === "binary") {
      continue;
    } else if (hunk) {
      [before, after] = hunk.slice(1).map(Number);
      file.lines.push({ kind: "hunk", text: line });
    } else if (file.lines.length) {
      const kind = KINDS[line[0]];
      if (kind) file.lines.push({ kind, text: line, before: kind !== "added" && before++, after: kind !== "removed" && after++ });
      if (kind in file) file[kind]++;
    } else if (line.startsWith("rename from ")) {
      file.note = `renamed from ${unquoted(line.slice(12))}`;
    } else if (line.startsWith("rename to ")) {
      file.name = unquoted(line.slice(10));
    } else {
      file.note = line === "GIT binary patch" ? "binary" : (line.match(/^(new|deleted) file|^new mode \d+/)?.[0] ?? file.note);
    }
  }
  return files;
}

function File({ file, startsOpen }) {
  const [open, setOpen] = useState(startsOpen);
  const [shown, setShown] = useState(LINES_AT_ONCE);
  const row = (line) => html`<tr class=${line.kind}><td>${line.before}</td><td>${line.after}</td><td>${line.text.replace("\r", "␍")}</td></tr>`;
  const rows = useMemo(() => open && file.lines.slice(0, shown).map(row), [file, open, shown]);
  return html`
    <details class="diff" open=${open} onToggle=${(event) => setOpen(event.target.open)}>
      <summary>
        <span class="mono">${file.name}</span> <span class="muted">${file.note}</span>
        <span class="counts"><span class="good text">+${file.added}</span> <span class="bad text">−${file.removed}</span></span>
      </summary>
      <table><tbody>${rows}</tbody></table>
      ${open && shown < file.lines.length && html`<button onClick=${() => setShown(shown + LINES_AT_ONCE)}>Show more lines</button>`}
    </details>
  `;
}

async function load(path, signal) {
  const { text, cut } = await readStart(path, MOST_READ, signal);
  const files = parse(text);
  return { files: files.slice(0, MOST_FILES), cut: cut || files.length > MOST_FILES };
}

export function Patch({ task, attempt }) {
  const path = attempt?.patch_size ? withQuery(at`/tasks/${task.id}/artifacts/content`, { path: "changes.patch", attempt: attempt.number }) : null;
  const live = useLive(path, 0, load);
  if (!path) {
    const title = attempt?.patch_size === 0 ? "It changed nothing" : task.ended_at ? "There is no patch" : "The patch is made when the agent has ended";
    return html`<${Card}><${Empty} title=${title} /><//>`;
  }
  function list({ files, cut }) {
    let lines = 0;
    return html`
      ${files.map((file) => html`<${File} file=${file} startsOpen=${(lines += file.lines.length) <= LINES_OPEN || file === files[0]} />`)}
      ${cut && html`<${Notice} tone="warn">This is only its start. Download it to see the rest.<//>`}
    `;
  }
  const save = html`<${Action} reads act=${() => download(path, "changes.patch")} label="Download patch">Download<//>`;
  return html`<${Card} title="Patch, ${size(attempt.patch_size)}" aside=${save}><${Loaded} of=${live}>${list}<//><//>`;
}
