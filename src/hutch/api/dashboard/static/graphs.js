import { at, useLive } from "./api.js";
import { clock, size } from "./format.js";
import { Card, Empty, Loaded, html } from "./ui.js";

const [WIDTH, HEIGHT] = [300, 100];
const SHORTEST_SPAN = 60_000;

function Graph({ name, samples, figure, limit, show }) {
  const times = samples.map((sample) => Date.parse(sample.taken_at));
  const end = times.at(-1);
  const start = Math.min(times[0], end - SHORTEST_SPAN);
  const peak = Math.max(...samples.map((sample) => sample[figure]));
  const top = Math.min(Math.max(1.25 * peak, limit / 100), limit);
  const x = (time) => (WIDTH * (time - start)) / (end - start);
  const line = samples.map((sample, place) => `${x(times[place])},${HEIGHT * (1 - sample[figure] / top)}`).join(" ");
  const now = `${show(samples.at(-1)[figure])} of ${show(limit)}`;
  return html`
    <${Card} title=${name} aside=${html`<span>${now}</span>`}>
      <figure class="graph">
        <span class="muted">${show(top)}</span>
        <svg viewBox="0 0 ${WIDTH} ${HEIGHT}" preserveAspectRatio="none" role="img" aria-label="${name}: now ${now}, at most ${show(peak)}">
          <polygon points="${x(times[0])},${HEIGHT} ${line} ${WIDTH},${HEIGHT}" />
          <polyline points="${line} ${line.split(" ").at(-1)}" />
        </svg>
        <figcaption class="muted"><span>${clock(start)}</span><span>${clock(end)}</span></figcaption>
      </figure>
    <//>
  `;
}

export function Graphs({ sandbox }) {
  const cores = (amount) => `${+amount.toFixed(2)} cores`;
  const graphs = ({ samples }) =>
    samples.length
      ? html`
          <div class="columns three">
            <${Graph} name="CPU" samples=${samples} figure="cpus" limit=${sandbox.cpus} show=${cores} />
            <${Graph} name="Memory" samples=${samples} figure="memory" limit=${sandbox.memory} show=${size} />
            <${Graph} name="Disk" samples=${samples} figure="disk" limit=${sandbox.disk} show=${size} />
          </div>
          <p class="muted">It is measured every 5 seconds, from when this page was first opened, and the last hour is kept.</p>
        `
      : html`<${Card}><${Empty} title="Nothing has been measured">Its use is measured while it runs.<//><//>`;
  return html`<${Loaded} of=${useLive(at`/sandboxes/${sandbox.id}/usage`, 2500)}>${graphs}<//>`;
}
