import { useState } from "preact/hooks";
import { call, useLive, withQuery } from "./api.js";
import { size } from "./format.js";
import { Action, Badge, Card, Empty, Heading, Loaded, Moment, Pager, Table, Tags, html, usePages } from "./ui.js";

export const limitsOf = (sandbox) => `${sandbox.cpus} CPU, ${size(sandbox.memory)}`;

const COLUMNS = {
  Sandbox: (sandbox) => html`<a class="name" href="#/sandboxes/${sandbox.id}">${sandbox.name ?? sandbox.id}</a> <${Tags} of=${sandbox.tags} />`,
  State: (sandbox) => html`<${Badge} state=${sandbox.state} />`,
  Image: (sandbox) => html`<span class="brief" title=${sandbox.image}>${sandbox.image}</span>`,
  Runtime: (sandbox) => sandbox.runtime,
  Limits: limitsOf,
  Created: (sandbox) => html`<${Moment} at=${sandbox.created_at} />`,
  Expires: (sandbox) => !sandbox.ended_at && html`<${Moment} at=${sandbox.expires_at} />`,
};

export function SandboxList() {
  const [destroyed, setDestroyed] = useState(false);
  const pages = usePages(destroyed);
  const live = useLive(withQuery("/sandboxes", { destroyed, limit: 50, cursor: pages.cursor }), 1000);
  const create = async () => (location.hash = `#/sandboxes/${(await call("POST", "/sandboxes", {})).id}`);
  const nothing = html`<${Empty} title="No sandboxes" command="hutch create --name box">A sandbox is a disposable Linux machine.<//>`;
  return html`
    <${Heading} title="Sandboxes">
      <div class="actions">
        <label><input type="checkbox" checked=${destroyed} onChange=${(event) => setDestroyed(event.target.checked)} /> Destroyed ones too</label>
        <${Action} act=${create}>New sandbox<//>
      </div>
    <//>
    <${Card}>
      <${Loaded} of=${live}>
        ${({ sandboxes, next_cursor }) => html`
          ${sandboxes.length ? html`<${Table} rows=${sandboxes} keyOf=${(sandbox) => sandbox.id} columns=${COLUMNS} />` : nothing}
          <${Pager} pages=${pages} next=${next_cursor} />
        `}
      <//>
    <//>
  `;
}
