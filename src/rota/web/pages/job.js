import { Action, act, retry } from "../actions.js";
import { useLive } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Facts, JobLink, Page, Pending, Progress, Reason, Table, html } from "../parts.js";
import { here, mayChange } from "../state.js";
import { outlook } from "./jobs.js";
import { TaskGrid } from "./task_grid.js";
import { Task } from "./task.js";
import { Tasks } from "./tasks.js";
import { Timeline } from "./timeline.js";

const ABOVE = ["Jobs", "#/jobs"];
const quoted = (word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function Actions({ job: { id, owner, state, tasks, results_expired, reason } }) {
  if (!mayChange(owner) || results_expired) return null;
  const [path, live] = [`/jobs/${id}`, !format.isFinished(state)];
  const held = state === "held" || reason?.kind === "held";
  return html`
    ${tasks.failed > 0 && html`<${Action} kind="primary" label="Retry ${format.number(tasks.failed)} failed" run=${() => retry(id, null, false)} />`}
    ${!live && tasks.cancelled > 0 && html`<${Action} label="Retry with the cancelled" run=${() => retry(id, null, true)} />`}
    ${live && held && html`<${Action} label="Release" run=${() => act(`${path}/release`, {}, `Released job ${id}`)} />`}
    ${live && !held && html`<${Action} label="Hold" run=${() => act(`${path}/hold`, {}, `Job ${id} starts no more tasks`)} />`}
    ${live && html`<${Action} label="Cancel" sure="Cancel job ${id}, and stop ${format.counted(tasks.running, "running task")}?"
      run=${() => act(`${path}/cancel`, {}, `Cancelled job ${id}`)} />`}
  `;
}

// A browser cannot read the submitter's files, so its Retry runs what the server has.
function StoredCode({ job: { id, owner, tasks, script, snapshot_bytes, results_expired } }) {
  const copies = [script && (script === "-" ? "its script" : script), snapshot_bytes !== null && "its directory"].filter(Boolean);
  if (!copies.length || !(tasks.failed || tasks.cancelled) || !mayChange(owner) || results_expired) return null;
  const canRefresh = script !== "-" || snapshot_bytes !== null;
  return html`<p class="inset" role="note">
    Retry runs the stored copy of ${format.plain(copies.join(" and "))}, without later edits.
    ${canRefresh && html` To take the code as it is now, run <code>rota retry ${tasks.failed ? "" : "--cancelled "}${id}</code>`}
  </p>`;
}

function Undelivered({ job: { id, undelivered_files, undelivered_because, private: isPrivate, cwd } }) {
  if (!undelivered_files || isPrivate) return null;
  return html`<p class="inset" role="note">
    ${format.counted(undelivered_files, "file")} not yet delivered to ${format.plain(cwd)}${undelivered_because && ` (${format.plain(undelivered_because)})`}.
    To get them, run <code>rota fetch ${id}</code>
  </p>`;
}

function Why({ id }) {
  const { data } = useLive(`/jobs/${id}/why`, {}, { everyMs: 5000 });
  if (!data?.blockers.length) return null;
  const list = (items) => items.length > 0 && html`<ul>${items.slice(0, 5).map((item) => html`<li>${item}</li>`)}</ul>`;
  const reasons = (texts) => list(texts.map((text) => html`<${Reason} text=${text} />`));
  const facts = {
    Because: reasons(data.blockers.map((blocker) => blocker.message)),
    "First ahead of it": list(
      data.ahead.map(({ job, name, because }) => html`<${JobLink} job=${{ id: job, name }} />: ${because}`),
    ),
    "Expected to start": data.estimated_start && format.moment(data.estimated_start),
    Sooner: reasons(data.advice),
  };
  return html`<${Card} title="Why it waits"><div class="long"><${Facts} facts=${facts} /></div><//>`;
}

function Failures({ job }) {
  const examples = ({ tasks, count }) => html`
    ${tasks.map((task) => html`<a class="chip" href=${here({ task, attempt: null })} aria-label="Task ${task}">${task}</a>`)}
    ${count > tasks.length && html`<a href=${here({ tasks: "failed", cursor: null })}>more</a>`}
  `;
  const columns = [
    ["Tasks", (group) => html`<b class="bad">${format.number(group.count)}</b>`, "number narrow"],
    ["Cause", (group) => format.plain(group.message), "prose"],
    ["Read one", examples, "prose"],
  ];
  return html`<${Card} title="Failures by cause"><${Table} columns=${columns} rows=${job.failures} keyOf=${(group) => group.kind} /><//>`;
}

export function Job({ name, query }) {
  const { data: job, error } = useLive(`/jobs/${/^\d{1,15}$/.test(name) ? name : 0}`);
  if (!job) return html`<${Page} title="Job ${name}" above=${ABOVE}><${Card}><${Pending} error=${error} /><//><//>`;
  const words = [job.script, ...(job.command ?? ["Python calls"])].filter(Boolean);
  const facts = {
    Job: String(job.id),
    Owner: job.owner,
    Queue: job.queue,
    "Each task": format.request(job.request),
    Submitted: format.moment(job.submitted_at),
    ...(job.begin_at && { Begins: format.moment(job.begin_at) }),
    [job.ended_at ? "Ended" : "Outlook"]: html`${job.ended_at && `${format.ago(job.ended_at)}, `}<${Reason} text=${outlook(job)} />`,
  };
  // What describes a finished job is read once, and again if it is retried.
  const pace = { everyMs: job.ended_at ? 0 : 2000, when: job.ended_at };
  const task = query.task ?? job.failures[0]?.tasks[0];
  return html`
    <${Page} title=${[job.name, html`<${Badge} state=${job.state} />`]} above=${ABOVE} actions=${html`<${Actions} job=${job} />`}>
      <${Card}>
        <${Facts} facts=${facts} />
        <div class="inset"><${Progress} tasks=${job.tasks} /></div>
        <${StoredCode} job=${job} />
        <${Undelivered} job=${job} />
        ${words.length > 0 && !job.private && html`<pre class="command" title="In ${job.cwd}">${format.plain(job.command ? words.map(quoted).join(" ") : words[0])}</pre>`}
      <//>
      ${!job.ended_at && !job.tasks.running && html`<${Why} id=${job.id} />`}
      ${job.failures.length > 0 && html`<${Failures} job=${job} />`}
      ${job.tasks.total > 1 && html`<${TaskGrid} job=${job} query=${query} pace=${pace} />`}
      <${Tasks} job=${job} query=${query} pace=${pace}>
        ${(first) => (task ?? first) !== undefined && html`<${Task} key=${String(task ?? first)} job=${job} number=${task ?? first} query=${query} pace=${pace} />`}
      <//>
      ${job.started_at && html`<${Timeline} job=${job} pace=${pace} />`}
    <//>
  `;
}
