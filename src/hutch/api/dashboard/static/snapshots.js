import { at, call, useLive, withQuery } from "./api.js";
import { size } from "./format.js";
import { Action, Card, Empty, Loaded, Moment, html, tell } from "./ui.js";

const CAUSES = { restore: "left by a rewind", fork: "the moment of a fork", checkpoint: "a task's checkpoint" };

export function Snapshots({ sandbox, refresh }) {
  const path = at`/sandboxes/${sandbox.id}`;
  const live = useLive(withQuery("/snapshots", { sandbox: sandbox.id, deleted: true, limit: 1000 }), 2000);
  const changed = () => (live.refresh(), refresh());
  const fork = async (source) => (location.hash = `#/sandboxes/${(await call("POST", `${source}/fork`, {})).sandboxes[0].id}`);

  async function rewind(snapshot) {
    await call("POST", `${path}/restore`, { snapshot: snapshot.id });
    tell(`Rewound to ${snapshot.name ?? snapshot.id}.`);
    changed();
  }

  function row(snapshot) {
    const name = snapshot.name ?? snapshot.id;
    const about = [CAUSES[snapshot.taken_by], snapshot.files_only && "files only", snapshot.deleted_at ? "deleted" : size(snapshot.size)];
    const rewinds = sandbox.state !== "destroyed" && snapshot.taken_by !== "checkpoint";
    return html`
      <div class="node ${snapshot.id === sandbox.head ? "head" : ""}">
        <span class="name ${snapshot.deleted_at ? "muted" : ""}">${name}</span>
        ${snapshot.id === sandbox.head && html`<span class="badge busy">you are here</span>`}
        <span class="muted">${about.filter(Boolean).join(" · ")} · <${Moment} at=${snapshot.created_at} /></span>
        ${!snapshot.deleted_at &&
        html`<div class="actions">
          <${Action} label="Fork ${name}" act=${() => fork(at`/snapshots/${snapshot.id}`)}>Fork<//>
          ${rewinds &&
          html`<${Action} label="Rewind to ${name}" act=${() => rewind(snapshot)} question="Rewind to ${name}? The present state is saved first.">Rewind<//>`}
        </div>`}
      </div>
    `;
  }

  function tree({ snapshots }) {
    const known = new Set(snapshots.map((snapshot) => snapshot.id));
    const children = Map.groupBy(snapshots.toReversed(), (snapshot) => (known.has(snapshot.parent) ? snapshot.parent : null));

    // A line goes on with its latest child. The others branch off.
    function line(first) {
      const items = [];
      for (let snapshot = first; snapshot; ) {
        const next = children.get(snapshot.id) ?? [];
        items.push(html`<li key=${snapshot.id}>${row(snapshot)}${next.slice(0, -1).map(line)}</li>`);
        snapshot = next.at(-1);
      }
      return html`<ol key=${first.id}>${items}</ol>`;
    }

    return snapshots.length
      ? html`<div class="tree">${children.get(null).map(line)}</div>`
      : html`<${Empty} title="No snapshots">A snapshot saves its files and processes, to rewind to or to fork.<//>`;
  }

  const actions = html`
    <div class="actions">
      <${Action} act=${() => call("POST", `${path}/snapshots`, {}).then(changed)}>Take a snapshot<//>
      <${Action} act=${() => fork(path)}>Fork now<//>
    </div>
  `;
  return html`<${Card} title="Snapshots" aside=${!sandbox.ended_at && actions}><${Loaded} of=${live}>${tree}<//><//>`;
}
