// The frame around every page, and which page the address asks for.
import { render } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { isSignedIn, signInWithTicket, signOut, useLive } from "./api.js";
import { Overview } from "./overview.js";
import { SandboxPage } from "./sandbox.js";
import { SandboxList } from "./sandboxes.js";
import { SignIn } from "./sign-in.js";
import { TaskPage } from "./task.js";
import { TaskList } from "./tasks.js";
import { Badge, Empty, Loaded, Notice, Status, html } from "./ui.js";

const SECTIONS = { "": "Overview", tasks: "Tasks", sandboxes: "Sandboxes" };
const THEME = "hutch-theme";

function useEvent(name, handle) {
  useEffect(() => {
    addEventListener(name, handle);
    return () => removeEventListener(name, handle);
  }, []);
}

function route() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id, tab] = path.split("/");
  return { section, id, tab, query: new URLSearchParams(query) };
}

function Page({ section, id, tab, query }) {
  if (section === "") return html`<${Overview} />`;
  if (section === "tasks") return id ? html`<${TaskPage} key=${id} id=${id} tab=${tab} />` : html`<${TaskList} query=${query} />`;
  if (section === "sandboxes") return id ? html`<${SandboxPage} key=${id} id=${id} tab=${tab} />` : html`<${SandboxList} />`;
  return html`<${Empty} title="There is no such page"><a href="#/">Go to the overview</a><//>`;
}

function ThemeChoice() {
  const [theme, setTheme] = useState(document.documentElement.dataset.theme);
  function choose({ target: { value } }) {
    localStorage.setItem(THEME, (document.documentElement.dataset.theme = value));
    setTheme(value);
  }
  return html`
    <select aria-label="Theme" value=${theme} onChange=${choose}>
      <option value="system">System</option>
      <option value="light">Light</option>
      <option value="dark">Dark</option>
    </select>
  `;
}

function Toast() {
  const [told, setTold] = useState(null);
  useEvent("tell", (event) => setTold(event.detail));
  useEffect(() => {
    const timer = told && setTimeout(() => setTold(null), told.tone === "good" ? 5000 : 20_000);
    return () => clearTimeout(timer);
  }, [told]);
  return html`
    <div class="toast" aria-live="polite">
      ${told && html`<${Notice} tone=${told.tone}>${told.message} <button onClick=${() => setTold(null)}>Dismiss</button><//>`}
    </div>
  `;
}

function Frame() {
  const [place, setPlace] = useState(route);
  const live = useLive("/status", 2000);
  const main = useRef();
  const status = live.data;
  useEvent("hashchange", () => setPlace(route()));
  useEffect(() => main.current.focus({ preventScroll: true }), [place.section, place.id]);
  return html`
    <header class="bar">
      <a class="brand" href="#/"><img src="dashboard/icon.svg" alt="" />Hutch</a>
      <nav aria-label="Main">
        ${Object.entries(SECTIONS).map(([section, name]) => html`<a href="#/${section}" aria-current=${section === place.section && "page"}>${name}</a>`)}
      </nav>
      ${status?.drained && html`<${Badge} state="drained" />`}
      ${status && status.level !== "normal" && html`<${Badge} state=${status.level} />`}
      ${status && html`<span class="muted">${status.project} · ${status.role}</span>`}
      <${ThemeChoice} />
      <button onClick=${() => signOut()}>Sign out</button>
    </header>
    <main ref=${main} tabindex="-1">
      ${status && live.error && html`<${Notice}>${live.error.message} This is what was last seen, until it is back.<//>`}
      <${Loaded} of=${live}>${() => html`<${Status.Provider} value=${status}><${Page} ...${place} /><//>`}<//>
    </main>
    <${Toast} />
  `;
}

function App({ refusal }) {
  const [state, setState] = useState({ signedIn: isSignedIn() && !refusal, why: refusal });
  useEvent("signed-out", (event) => setState({ signedIn: false, why: event.detail }));
  return state.signedIn ? html`<${Frame} />` : html`<${SignIn} why=${state.why} done=${() => setState({ signedIn: true })} />`;
}

const ticketInAddress = () => location.hash.match(/^#ticket=(.*)/)?.[1];
const ticket = ticketInAddress();
let refusal = "";
document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "system";
addEventListener("hashchange", () => ticketInAddress() && location.reload());
if (ticket) {
  history.replaceState(null, "", "#/");
  await signInWithTicket(ticket).catch((error) => (refusal = isSignedIn() ? "" : error.message));
}
render(html`<${App} refusal=${refusal} />`, document.getElementById("root"));
