// The frame around every page, and which page the address means.
import { render } from "./vendor/preact.js";
import { useEffect } from "./vendor/hooks.js";
import { Question, Toast } from "./actions.js";
import { identify, request } from "./api.js";
import { clock } from "./format.js";
import { Card, Empty, Page, html } from "./parts.js";
import { address, caller, lostSince, route, toast, warning } from "./state.js";
import { Job } from "./pages/job.js";
import { Jobs } from "./pages/jobs.js";
import { Node, Nodes } from "./pages/nodes.js";
import { Overview } from "./pages/overview.js";
import { Pools } from "./pages/pools.js";
import { Usage } from "./pages/usage.js";

const PAGES = new Map([
  ["", ["Overview", Overview]],
  ["jobs", ["Jobs", Jobs, Job]],
  ["nodes", ["Nodes", Nodes, Node]],
  ["pools", ["Pools", Pools]],
  ["usage", ["Usage", Usage]],
]);

const Nowhere = () => html`
  <${Page} title="No such page"><${Card}><${Empty} title="Nothing is at this address">Try the <a href="#/">overview</a>.<//><//><//>
`;

const SignedOut = () => html`
  <${Page} title="Sign in">
    <${Card}>
      <${Empty} title=${location.pathname === "/login" ? "This link has been used, or has expired" : "You are not signed in"}>
        Run <code>rota web</code> in a terminal. It opens this page with a link that works once.
      <//>
    <//>
  <//>
`;

const focusMain = () => document.querySelector("main").focus({ preventScroll: true });

function App() {
  const [{ path, page, key, query }, who, lost] = [route(address.use()), caller.use(), lostSince.use()];
  const warned = warning.use();
  const Shown = PAGES.get(page)?.[key ? 2 : 1] ?? Nowhere;
  useEffect(() => {
    scrollTo(0, 0);
    if (document.activeElement === document.body && who) focusMain();
  }, [path, query.before, query.page]);
  useEffect(() => void (who && location.pathname !== "/" && history.replaceState(null, "", `/${location.hash}`)), [who]);
  const signOut = () => request("/web/logout", {}, {}).then(identify, (error) => toast.set({ text: `You are not signed out: ${error.message}`, failed: true }));
  return html`
    <button class="skip" onClick=${focusMain}>Skip to the page</button>
    <header class="top">
      <a class="brand" href="#/"><img src="/static/icon.svg" alt="" width="22" height="22" /><span>rota</span></a>
      <nav aria-label="Pages">
        ${[...PAGES].map(([name, [title]]) => html`<a href="#/${name}" aria-current=${name === page && "page"}>${title}</a>`)}
      </nav>
      ${who && html`<span class="who">${who.name}${who.admin && " (admin)"} <button onClick=${signOut}>Sign out</button></span>`}
    </header>
    <div role="alert" class="notice">
      ${lost && html`<div class="alarm">Lost the server at ${clock(lost / 1000)}. This is what it last said; trying again…</div>`}
      ${warned && html`<div class="alarm">${warned[0].toUpperCase()}${warned.slice(1)}.</div>`}
    </div>
    <main tabindex="-1" class=${lost ? "stale" : undefined}>
      ${who ? html`<${Shown} key=${path} name=${key} query=${query} />` : who === null && html`<${SignedOut} />`}
    </main>
    <${Question} /><${Toast} />
  `;
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, select")) {
    event.preventDefault();
    search.focus();
  }
});
identify();
render(html`<${App} />`, document.getElementById("app"));
