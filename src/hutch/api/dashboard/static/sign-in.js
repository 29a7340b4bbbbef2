import { useState } from "preact/hooks";
import { signInWithToken } from "./api.js";
import { Notice, html } from "./ui.js";

export function SignIn({ why, done }) {
  const [refusal, setRefusal] = useState(why);

  function submit(event) {
    event.preventDefault();
    const refused = (error) => setRefusal(error.status === 401 ? "That token is wrong, or has ended." : error.message);
    signInWithToken(event.target.elements.token.value.trim()).then(done, refused);
  }

  return html`
    <main class="sign-in">
      <form class="card" onSubmit=${submit}>
        <h1 class="brand"><img src="dashboard/icon.svg" alt="" />Hutch</h1>
        <p class="muted">Run <code>hutch dashboard</code> for a link that signs you in, or paste a token.</p>
        ${refusal && html`<${Notice}>${refusal}<//>`}
        <label>Token <input name="token" type="password" autocomplete="off" required autofocus /></label>
        <button class="primary">Sign in</button>
      </form>
    </main>
  `;
}
