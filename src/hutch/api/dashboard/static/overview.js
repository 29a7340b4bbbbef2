import { useLive } from "./api.js";
import { count, duration, percent, size } from "./format.js";
import { Badge, Card, Empty, Heading, Loaded, Meter, Notice, Table, html, useStatus } from "./ui.js";

const IN_BYTES = ["memory", "disk", "snapshots", "volumes", "images"];

const Figure = ({ name, value, share, link, children }) => html`
  <section class="card figure">
    <h2>${link ? html`<a href=${link}>${name}</a>` : name}</h2>
    <strong>${value}</strong>
    ${share !== undefined && html`<${Meter} label=${name} share=${share} />`}
    <span class="muted">${children}</span>
  </section>
`;

export function Overview() {
  const status = useStatus();
  const { memory_total: memory, disk_total: disk } = status;
  return html`
    <${Heading} title="Overview"><span class="muted">Hutch ${status.version} · ${status.runtime} · node ${status.node}</span><//>
    ${status.drained && html`<${Notice} tone="warn">The host is drained, and takes no new work until <code>hutch node undrain</code>.<//>`}
    ${status.full && html`<${Notice} tone="warn">The host is full: ${status.full}.<//>`}
    <div class="figures">
      <${Figure} name="Level" value=${html`<${Badge} state=${status.level} />`}>${status.pressure ?? "Nothing is running short"}<//>
      <${Figure} name="Sandboxes" link="#/sandboxes" value=${count(status.running)}>running, with ${status.paused} paused and ${status.failed} failed<//>
      <${Figure} name="Tasks" link="#/tasks" value=${count(status.tasks_running)} share=${status.tasks_running / status.tasks_limit}>
        of ${status.tasks_limit} at once, with ${count(status.tasks_queued)} queued
      <//>
      <${Figure} name="Memory" value=${size(memory - status.memory_available)} share=${1 - status.memory_available / memory}>used, and ${size(status.memory_available)} free<//>
      <${Figure} name="Storage" value=${size(disk - status.disk_available)} share=${1 - status.disk_available / disk}>used, and ${size(status.disk_available)} free<//>
    </div>
    <div class="columns"><${Pools} /><${Quotas} project=${status.project} /></div>
    ${status.project === "default" && html`<${Slos} />`}
  `;
}

function Pools() {
  const nameOf = (pool) => pool.image ?? `snapshot ${pool.snapshot}`;
  const columns = {
    Source: nameOf,
    Ready: (pool) => html`
      <div class="gauge"><${Meter} label="Ready" tone="good" share=${pool.ready / pool.size} />${pool.ready} of ${pool.size}</div>
      ${pool.error && html`<span class="bad text">${pool.error}</span>`}
    `,
    Hits: (pool) => count(pool.hits),
    Misses: (pool) => count(pool.misses),
  };
  return html`
    <${Card} title="Warm pools">
      <${Loaded} of=${useLive("/pools", 2000)}>
        ${({ pools }) =>
          pools.length
            ? html`<${Table} rows=${pools} keyOf=${nameOf} columns=${columns} />`
            : html`<${Empty} title="No pools" command="hutch pool set base --size 2">A pool keeps sandboxes ready, so that a create takes milliseconds.<//>`}
      <//>
    <//>
  `;
}

function Quotas({ project }) {
  function table({ projects }) {
    const { quotas, used } = projects.find((each) => each.name === project);
    const show = (what, amount) => (IN_BYTES.includes(what) ? size(amount) : count(amount));
    const columns = {
      Resource: (what) => what,
      Used: (what) => html`
        <div class="gauge">
          <${Meter} label=${what} share=${quotas[what] ? used[what] / quotas[what] : 1} />
          ${show(what, used[what])} of ${show(what, quotas[what])}
        </div>
      `,
    };
    return Object.keys(quotas).length
      ? html`<${Table} rows=${Object.keys(quotas)} keyOf=${String} columns=${columns} />`
      : html`<${Empty} title="This project has no quotas" command="hutch project set ${project} --sandboxes 50" />`;
  }
  return html`<${Card} title="Quotas"><${Loaded} of=${useLive("/projects", 5000)}>${table}<//><//>`;
}

function Slos() {
  const toneOf = (left) => (left > 0.5 ? "good" : left > 0.1 ? "warn" : "bad");
  const columns = {
    Objective: (slo) => slo.description,
    Target: (slo) => `${percent(slo.target, 2)} over ${duration(slo.window)}`,
    Met: (slo) => (slo.attained === null ? html`<span class="muted">nothing yet</span>` : percent(slo.attained, 2)),
    "Budget left": ({ budget_left: left }) => html`
      <div class="gauge"><${Meter} label="Budget left" share=${left} tone=${toneOf(left)} />${left < 0 ? "spent" : percent(left)}</div>
    `,
    "Burn rate, 1 h": ({ burn_rate: rates }) => (rates["1h"] === null ? "–" : `${+rates["1h"].toFixed(1)}×`),
    Advice: (slo) => html`<span class="${toneOf(slo.budget_left)} text">${slo.advice}</span>`,
  };
  return html`
    <${Card} title="Objectives and error budgets">
      <${Loaded} of=${useLive("/slos", 10_000)}>${({ slos }) => html`<${Table} rows=${slos} keyOf=${(slo) => slo.name} columns=${columns} />`}<//>
    <//>
  `;
}
