import { at, call, download, useLive, withQuery } from "./api.js";
import { clock, count, dollars, duration, secondsBetween, size, words } from "./format.js";
import { Log } from "./log.js";
import { Patch } from "./patch.js";
import { costOf, timeOf } from "./tasks.js";
import { Action, Badge, Card, Empty, Facts, Heading, Loaded, Moment, Notice, Pager, Table, Tabs, Tags, html, toneOf, usePages } from "./ui.js";

const TABS = ["log", "patch", "attempts", "artifacts"];
const ARTIFACTS_A_PAGE = 200;
const linkTo = (section, id) => id && html`<a href="#/${section}/${id}">${id}</a>`;
const total = (task, figure) => task.attempts.reduce((sum, attempt) => sum + attempt[figure], 0);
const tokens = (taken, given) => taken + given > 0 && `${count(taken)} in, ${count(given)} out`;

export function TaskPage({ id, tab }) {
  const live = useLive(at`/tasks/${id}`, 1000);
  return html`<${Loaded} of=${live}>${(task) => html`<${Task} task=${task} tab=${TABS.includes(tab) ? tab : "log"} refresh=${live.refresh} />`}<//>`;
}

function Task({ task, tab, refresh }) {
  const path = at`/tasks/${task.id}`;
  const cancel = () => call("POST", `${path}/cancel`, { reason: "someone asked on the dashboard" }).then(refresh);
  const retry = async () => (location.hash = `#/tasks/${(await call("POST", `${path}/retry`, {})).id}`);
  const facts = {
    Agent: task.agent,
    Submitted: html`<${Moment} at=${task.created_at} />`,
    Time: timeOf(task),
    Turns: total(task, "turns") || null,
    Tokens: tokens(total(task, "input_tokens"), total(task, "output_tokens")),
    Cost: costOf(task),
    "Now using": task.attempts.find((attempt) => attempt.tool)?.tool,
    Sandbox: linkTo("sandboxes", task.sandbox),
    Commit: task.commit?.slice(0, 10),
    Pushed: task.pushed?.slice(0, 10),
    "Retry of": linkTo("tasks", task.retry_of),
    "Retried as": linkTo("tasks", task.retried_as),
    Id: task.id,
  };
  return html`
    <${Heading} title=${task.name ?? task.id}>
      <${Badge} state=${task.state} /><${Tags} of=${task.labels} />
      <div class="actions">
        ${!task.ended_at && html`<${Action} act=${cancel} question="Stop this task? What it has made so far is collected.">Cancel task<//>`}
        ${task.failure === "collection" && html`<${Action} act=${() => call("POST", `${path}/collect`).then(refresh)}>Collect again<//>`}
        ${task.ended_at && html`<${Action} act=${retry}>Retry<//>`}
      </div>
    <//>
    ${task.error && html`<${Notice} tone=${task.state === "cancelled" ? "warn" : "bad"}>${task.error}<//>`}
    ${task.waiting && html`<${Notice} tone="warn">It is waiting. ${task.waiting}<//>`}
    <${Card}><${Facts} of=${facts} /><${Timeline} task=${task} /><//>
    <${Tabs} base="#/tasks/${task.id}" names=${TABS} current=${tab} />
    ${tab === "log" && html`<${Log} task=${task} />`}
    ${tab === "patch" && html`<${Patch} task=${task} attempt=${task.attempts[(task.attempt ?? 1) - 1]} />`}
    ${tab === "attempts" && html`<${Attempts} task=${task} />`}
    ${tab === "artifacts" && html`<${Artifacts} task=${task} />`}
  `;
}

function Timeline({ task }) {
  function stage({ state, entered_at }, place) {
    const next = task.stages[place + 1];
    const last = !next && task.ended_at;
    const seconds = last ? 0 : Math.max(secondsBetween(entered_at, next?.entered_at), 0);
    return html`
      <li class=${next ? "past" : toneOf(state)} style=${{ flexGrow: last ? 0 : Math.sqrt(seconds) }} aria-current=${!next && "step"}>
        <strong>${words(state)}</strong>
        <span class="muted">${last ? clock(entered_at) : duration(seconds)}</span>
      </li>
    `;
  }
  return task.stages.length > 0 && html`<ol class="timeline" aria-label="Stages">${task.stages.map(stage)}</ol>`;
}

function Attempts({ task }) {
  const card = (attempt) => html`
    <div key=${attempt.number}>
      <${Card} title="Attempt ${attempt.number}${attempt.number === task.attempt ? ", the result" : ""}" aside=${html`<${Badge} state=${attempt.state} />`}>
        <${Facts}
          of=${{
            "Exit code": attempt.exit_code,
            Verify: attempt.verify_exit_code !== null && (attempt.verify_exit_code ? `failed with ${attempt.verify_exit_code}` : "passed"),
            Turns: attempt.turns || null,
            Tokens: tokens(attempt.input_tokens, attempt.output_tokens),
            Cost: dollars(attempt.cost),
            "Now using": attempt.tool,
            Resumes: attempt.resumes || null,
            Checkpoint: attempt.checkpoint_at && html`<${Moment} at=${attempt.checkpoint_at} />`,
            Sandbox: linkTo("sandboxes", attempt.sandbox),
            Error: attempt.error ?? attempt.uncollected,
          }}
        />
      <//>
      <${Patch} task=${task} attempt=${attempt} />
    </div>
  `;
  if (!task.attempts.length) return html`<${Card}><${Empty} title="No attempt has started" /><//>`;
  return html`<div class="side-by-side" tabindex="0" role="group" aria-label="Attempts">${task.attempts.map(card)}</div>`;
}

function Artifacts({ task }) {
  const path = at`/tasks/${task.id}/artifacts`;
  const live = useLive(path, task.ended_at ? 0 : 3000);
  const pages = usePages();
  const [start, end] = [pages.cursor ?? 0, (pages.cursor ?? 0) + ARTIFACTS_A_PAGE];
  const save = (file) => download(withQuery(`${path}/content`, { path: file.path }), file.path.split("/").at(-1));
  const columns = {
    Path: (file) => html`<span class="mono">${file.path}</span> ${file.error && html`<span class="bad text">${file.error}</span>`}`,
    Size: (file) => size(file.size),
    "SHA-256": (file) => html`<span class="mono muted" title=${file.sha256}>${file.sha256.slice(0, 16)}</span>`,
    File: (file) => html`<${Action} reads label="Download ${file.path}" act=${() => save(file)}>Download<//>`,
  };
  const list = ({ artifacts }) =>
    artifacts.length
      ? html`
          <${Table} rows=${artifacts.slice(start, end)} keyOf=${(file) => file.path} columns=${columns} />
          <${Pager} pages=${pages} next=${end < artifacts.length ? end : null} />
        `
      : html`<${Empty} title="No artifacts">${task.ended_at ? "None were collected." : "They are collected when the agent has ended."}<//>`;
  return html`<${Card}><${Loaded} of=${live}>${list}<//><//>`;
}
