import { useLive, withQuery } from "./api.js";
import { dollars, duration, secondsBetween } from "./format.js";
import { Badge, Card, Empty, Heading, Loaded, Moment, Pager, Table, Tags, html, usePages } from "./ui.js";

const FILTERS = {
  All: [],
  Queued: ["pending"],
  "At work": ["staging", "provisioning", "ready", "running", "completing"],
  Completed: ["completed"],
  Failed: ["failed", "failed_preserved"],
  Cancelled: ["cancelled"],
};

export function costOf({ attempts }) {
  const known = attempts.filter((attempt) => attempt.cost !== null);
  return known.length ? dollars(known.reduce((sum, attempt) => sum + attempt.cost, 0)) : null;
}

export const timeOf = (task) => task.started_at && duration(secondsBetween(task.started_at, task.ended_at));

const COLUMNS = {
  Task: (task) => html`<a class="name" href="#/tasks/${task.id}">${task.name ?? task.id}</a> <${Tags} of=${task.labels} />`,
  State: (task) => html`<${Badge} state=${task.state} />`,
  Agent: (task) => task.agent,
  Submitted: (task) => html`<${Moment} at=${task.created_at} />`,
  Time: timeOf,
  Cost: costOf,
  Detail(task) {
    const detail = task.error ?? task.waiting ?? task.attempts.find((attempt) => attempt.tool)?.tool;
    return html`<span class="muted brief" title=${detail}>${detail}</span>`;
  },
};

export function TaskList({ query }) {
  const show = Object.hasOwn(FILTERS, query.get("show")) ? query.get("show") : "All";
  const text = query.get("search") ?? "";
  const terms = text.split(/\s+/).filter(Boolean);
  const [label, search] = [terms.filter((term) => term.includes("=")), terms.filter((term) => !term.includes("="))];
  const pages = usePages(show, text);
  const interval = terms.length ? 5000 : 1000; // A search may read through all of the project's tasks.
  const live = useLive(withQuery("/tasks", { state: FILTERS[show], label, search: search.join(" "), limit: 50, cursor: pages.cursor }), interval);
  const filter = (change) => location.replace(withQuery("#/tasks", { show, search: text, ...change }));
  const nothing =
    show === "All" && !terms.length
      ? html`<${Empty} title="No tasks yet" command='hutch task run --repo . --agent claude --prompt "Fix the failing test"'>
          A task takes a repository and a prompt to a patch.
        <//>`
      : html`<${Empty} title="No task matches"><a href="#/tasks">Show all</a><//>`;
  return html`
    <${Heading} title="Tasks" />
    <div class="filters">
      <input type="search" aria-label="Search tasks" placeholder="Name, id or label=value" value=${text} onInput=${(event) => filter({ search: event.target.value })} />
      <div class="choices" role="group" aria-label="State">
        ${Object.keys(FILTERS).map((name) => html`<button aria-pressed=${name === show} onClick=${() => filter({ show: name })}>${name}</button>`)}
      </div>
    </div>
    <${Card}>
      <${Loaded} of=${live}>
        ${({ tasks, next_cursor }) => html`
          ${tasks.length ? html`<${Table} rows=${tasks} keyOf=${(task) => task.id} columns=${COLUMNS} />` : nothing}
          <${Pager} pages=${pages} next=${next_cursor} />
        `}
      <//>
    <//>
  `;
}
