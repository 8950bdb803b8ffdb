// The pieces that pages are made of. All text goes in as text nodes.
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";
import { useEffect } from "./vendor/hooks.js";
import * as format from "./format.js";
import { here, queryOf, replaceHere, route } from "./state.js";

export const html = htm.bind(h);
export const TASK_STATES = ["succeeded", "failed", "cancelled", "running", "waiting"];
const TONES = {
  running: "running starting booting queued asked planned",
  succeeded: "succeeded up ready",
  failed: "failed lost failing unreachable benched",
  held: "held draining drained maintenance silent paused busy stopping full",
};

export function Page({ title, actions, above, children }) {
  const [text, ...more] = [title].flat();
  useEffect(() => void (document.title = `${text} · rota`), [text]);
  return html`
    ${above && html`<a class="above" href=${above[1]}>← ${above[0]}</a>`}
    <div class="heading"><h1>${text}</h1>${more}<div class="actions">${actions}</div></div>
    ${children}
  `;
}

export const Card = ({ title, aside, children, id }) => html`
  <section class="card" id=${id} aria-label=${title}>
    ${title && html`<header><h2>${title}</h2><div class="aside">${aside}</div></header>`} ${children}
  </section>
`;

export const Empty = ({ title, children }) => html`<div class="empty"><b>${title}</b><p>${children}</p></div>`;

// What stands in for an answer that is not there.
export const Pending = ({ error }) =>
  error ? html`<${Empty} title=${format.sentence(error)} />` : html`<div class="empty faint" aria-busy="true">Loading…</div>`;

export function Badge({ state }) {
  const tone = Object.keys(TONES).find((each) => TONES[each].split(" ").includes(state)) ?? "waiting";
  return html`<span class="badge ${tone}">${state}</span>`;
}

// A held job's running tasks go on, so it can be both.
export const JobState = ({ job }) =>
  html`<${Badge} state=${job.state} />${job.held && job.state !== "held" && html` <${Badge} state="held" />`}`;

// A column is [title, what a row shows there, classes]. Those of class "wide" are left out on a phone.
export const Table = ({ columns, rows, keyOf, chosen }) => html`
  <div class="scroll">
    <table>
      <thead>
        <tr>${columns.map(([title, , kind]) => html`<th scope="col" class=${kind}>${title}</th>`)}</tr>
      </thead>
      <tbody>
        ${rows.map(
          (row) => html`
            <tr key=${keyOf(row)} class=${keyOf(row) === chosen ? "chosen" : undefined}>
              ${columns.map(([, cell, kind]) => html`<td class=${kind}>${cell(row)}</td>`)}
            </tr>
          `,
        )}
      </tbody>
    </table>
  </div>
`;

// A part is [amount, class].
export const Bar = ({ parts, whole, label, mark }) => html`
  <div class="bar" role="img" aria-label=${label} title=${label}>
    ${parts.map(([amount, kind]) => amount > 0 && html`<i class=${kind} style=${{ width: `${(100 * amount) / whole}%` }} />`)}
    ${mark !== undefined && html`<u style=${{ left: `${(100 * mark) / whole}%` }} />`}
  </div>
`;

export const describe = (tasks) =>
  TASK_STATES.filter((state) => tasks[state]).map((state) => `${format.number(tasks[state])} ${state}`).join(", ");

export const Progress = ({ tasks }) => html`
  <div class="measure">
    <${Bar} whole=${tasks.total} label=${describe(tasks)} parts=${TASK_STATES.slice(0, 4).map((state) => [tasks[state], state])} />
    <span>
      ${tasks.total === 1 ? "1 task" : `${format.number(tasks.succeeded + tasks.failed + tasks.cancelled)} of ${format.number(tasks.total)}`}
      ${tasks.failed > 0 && tasks.total > 1 && html` <em class="bad">${format.number(tasks.failed)} failed</em>`}
    </span>
  </div>
`;

export function Meter({ used, whole, show = format.number }) {
  const label = `${show(used)} of ${show(whole)}`;
  return html`<div class="measure"><${Bar} whole=${whole} label=${label} parts=${[[used, "running"]]} /><span>${label}</span></div>`;
}

export const Facts = ({ facts }) => html`
  <dl class="facts">
    ${Object.entries(facts).map(([name, value]) => value && html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>
`;

// Links that set one part of the address's query.
export const Choices = ({ name, label, choices, current, clearing }) => html`
  <nav class="choices" aria-label=${label}>
    ${Object.entries(choices).map(
      ([value, text]) => html`<a href=${here({ ...clearing, [name]: value })} aria-current=${value === current}>${text}</a>`,
    )}
  </nav>
`;

export const Search = ({ label, clearing }) => html`
  <input
    type="search"
    maxlength="200"
    aria-label=${label}
    placeholder="${label}  ( / )"
    value=${route().query.q ?? ""}
    onInput=${(event) => replaceHere({ q: event.target.value, ...clearing })}
  />
`;

export const JobLink = ({ job, task }) => html`
  <a class="job" href="#/jobs/${job.id}${queryOf({ task })}"><span class="faint">${job.id}</span> <bdi>${job.name}</bdi></a>
`;

export const NodeLink = ({ name }) => html`<a href="#/nodes/${name}">${name}</a>`;
export const Reason = ({ text }) => text?.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));
