import { at, call, useLive, withQuery } from "./api.js";
import { Files } from "./files.js";
import { size, words } from "./format.js";
import { Graphs } from "./graphs.js";
import { limitsOf } from "./sandboxes.js";
import { Snapshots } from "./snapshots.js";
import { Terminal } from "./terminal.js";
import { Action, Badge, Card, Empty, Facts, Heading, Loaded, Moment, Notice, Pager, Table, Tabs, Tags, html, usePages } from "./ui.js";

const TABS = ["resources", "terminal", "files", "network", "snapshots", "history"];

const networkOf = ({ network }) =>
  typeof network === "string" ? network : ["allow", "deny"].map((kind) => `${kind} ${network[kind].join(", ") || "nothing"}`).join("; ");

export function SandboxPage({ id, tab }) {
  const live = useLive(at`/sandboxes/${id}`, 1000);
  return html`<${Loaded} of=${live}>${(sandbox) => html`<${Sandbox} sandbox=${sandbox} tab=${TABS.includes(tab) ? tab : TABS[0]} refresh=${live.refresh} />`}<//>`;
}

function Sandbox({ sandbox, tab, refresh }) {
  const path = at`/sandboxes/${sandbox.id}`;
  const { state, tags } = sandbox;
  const facts = {
    Image: sandbox.image,
    Runtime: sandbox.runtime,
    Limits: `${limitsOf(sandbox)}, ${size(sandbox.disk)} of disk`,
    Network: networkOf(sandbox),
    Secrets: sandbox.secrets.join(", "),
    Created: html`<${Moment} at=${sandbox.created_at} />`,
    Expires: !sandbox.ended_at && sandbox.expires_at && html`<${Moment} at=${sandbox.expires_at} />`,
    "Forked from": sandbox.forked_from && html`<a href="#/sandboxes/${sandbox.forked_from}">${sandbox.forked_from}</a>`,
    Task: tags["task-role"] && tags.task && html`<a href=${at`#/tasks/${tags.task}`}>${tags.task}</a>`,
    Id: sandbox.id,
  };
  const toggle = { running: "Pause", paused: "Resume" }[state]; // One button, which keeps the focus.
  const takesCalls = state === "running" || ["idle", "shutdown"].includes(sandbox.paused_by);
  const asleep = html`<${Card}><${Empty} title="The sandbox is ${state}">${state === "paused" && "Resume it first."}<//><//>`;
  return html`
    <${Heading} title=${sandbox.name ?? sandbox.id}>
      <${Badge} state=${state} /><${Tags} of=${tags} />
      <div class="actions">
        ${toggle && html`<${Action} act=${() => call("POST", `${path}/${toggle.toLowerCase()}`).then(refresh)}>${toggle}<//>`}
        ${state !== "destroyed" &&
        html`<${Action} act=${() => call("DELETE", path).then(refresh)} question="Destroy this sandbox, with its files? Its snapshots stay.">Destroy<//>`}
      </div>
    <//>
    ${sandbox.reason && html`<${Notice} tone=${state === "failed" ? "bad" : "warn"}>It ended: ${sandbox.reason}.<//>`}
    <${Card}><${Facts} of=${facts} /><//>
    <${Tabs} base="#/sandboxes/${sandbox.id}" names=${TABS} current=${tab} />
    ${tab === "resources" && (sandbox.ended_at ? asleep : html`<${Graphs} sandbox=${sandbox} />`)}
    <div hidden=${tab !== "terminal"}>${sandbox.ended_at ? asleep : html`<${Terminal} sandbox=${sandbox} />`}</div>
    ${tab === "files" && (takesCalls ? html`<${Files} key=${sandbox.generation} sandbox=${sandbox} />` : asleep)}
    ${tab === "network" && html`<${Events} sandbox=${sandbox} type="refused" title="Refused connections" nothing="No connection has been refused" />`}
    ${tab === "snapshots" && html`<${Snapshots} sandbox=${sandbox} refresh=${refresh} />`}
    ${tab === "history" && html`<${Events} sandbox=${sandbox} title="History" nothing="Nothing has happened to it" />`}
    ${tab === "history" && sandbox.console && html`<${Card} title="Console"><div class="log" tabindex="0">${sandbox.console}</div><//>`}
  `;
}

function Events({ sandbox, type, title, nothing }) {
  const pages = usePages();
  const live = useLive(withQuery("/events", { sandbox: sandbox.id, type, newest_first: true, limit: 50, cursor: pages.cursor }), 2000);
  const columns = {
    When: (event) => html`<${Moment} at=${event.occurred_at} />`,
    ...(type ? {} : { What: (event) => words(event.type) }),
    Detail: (event) => html`<span class="wraps">${event.message}</span>`,
  };
  const list = ({ events, next_cursor }) => html`
    ${events.length ? html`<${Table} rows=${events} keyOf=${(event) => event.id} columns=${columns} />` : html`<${Empty} title=${nothing} />`}
    <${Pager} pages=${pages} next=${next_cursor} />
  `;
  return html`<${Card} title=${title}><${Loaded} of=${live}>${list}<//><//>`;
}
