import { useRef } from "../vendor/hooks.js";
import { Action, act, retry } from "../actions.js";
import { useLive } from "../api.js";
import * as format from "../format.js";
import { Card, Facts, JobLink, JobState, Page, Pending, Progress, Reason, Table, html } from "../parts.js";
import { here, mayChange } from "../state.js";
import { outlook } from "./jobs.js";
import { Results } from "./results.js";
import { TaskGrid } from "./task_grid.js";
import { Task } from "./task.js";
import { Tasks } from "./tasks.js";
import { Timeline } from "./timeline.js";

const ABOVE = ["Jobs", "#/jobs"];

function Actions({ job: { id, owner, state, tasks, can_run, held } }) {
  if (!mayChange(owner) || !can_run) return null;
  const [path, live] = [`/jobs/${id}`, !format.isFinished(state)];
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
function StoredCode({ job: { id, owner, tasks, script, snapshot_bytes, can_run } }) {
  const copies = [script && (script === "-" ? "its script" : script), snapshot_bytes !== null && "its directory"].filter(Boolean);
  if (!copies.length || !(tasks.failed || tasks.cancelled) || !mayChange(owner) || !can_run) return null;
  const canRefresh = script !== "-" || snapshot_bytes !== null;
  return html`<p class="inset" role="note">
    Retry runs the stored copy of ${format.plain(copies.join(" and "))}, without later edits.
    ${canRefresh && html` To take the code as it is now, run <code>rota retry ${tasks.failed ? "" : "--cancelled "}${id}</code>`}
  </p>`;
}

function Undelivered({ job: { id, undelivered_files, undelivered_because, undelivered_paths, private: isPrivate, cwd } }) {
  if (!undelivered_files || isPrivate) return null;
  return html`<p class="inset" role="note">
    ${format.counted(undelivered_files, "file")} not yet delivered to ${format.plain(cwd)}${undelivered_because && ` (${format.plain(undelivered_because)})`}${undelivered_paths.length > 0 &&
    `: ${format.plain(undelivered_paths.join(", "))}${undelivered_files > undelivered_paths.length ? ", …" : ""}`}.
    To get them, run <code>rota fetch ${id}</code>
  </p>`;
}

function Edits({ job: { edits } }) {
  return edits && html`<p class="inset" role="note">
    ${format.counted(edits.count, "task")} (${edits.tasks}) started after an edit of ${format.plain(edits.files.join(", "))}.
    ${!edits.are_retries && html` With <code>--snapshot</code>, every task runs the code as it was at the submit.`}
  </p>`;
}

function Blocked({ id }) {
  const { data } = useLive(`/jobs/${id}/blocked`, {}, { everyMs: 5000 });
  const rows = Object.entries(data?.reasons ?? {});
  if (!rows.length) return null;
  const columns = [
    ["Task", ([task]) => html`<a href=${here({ task, attempt: null })}>${task}</a>`, "narrow"],
    ["Why", ([, reason]) => html`<${Reason} text=${reason} />`, "prose"],
  ];
  const aside = html`<span class="faint">${format.number(data.count)} in all</span>`;
  return html`<${Card} title="Waiting for other tasks" aside=${aside}><${Table} columns=${columns} rows=${rows} keyOf=${([task]) => task} /><//>`;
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

const sharedBy = ({ count, shared }) =>
  Object.keys(shared).length > 0 && `${count === 2 ? "both" : `all ${format.number(count)}`} have ${format.values(shared, " and ")}`;

function Failures({ job }) {
  const examples = ({ tasks, count }) => html`
    ${tasks.map((task) => html`<a class="chip" href=${here({ task, attempt: null })} aria-label="Task ${task}">${task}</a>`)}
    ${count > tasks.length && html`<a href=${here({ tasks: "failed", cursor: null })}>more</a>`}
  `;
  const columns = [
    ["Tasks", (group) => html`<b class="bad">${format.number(group.count)}</b>`, "number narrow"],
    ["Cause", (group) => html`${format.plain(group.message)}<div class="faint">${sharedBy(group)}</div>`, "prose"],
    ["Read one", examples, "prose"],
  ];
  const others = job.tasks.failed - format.sum(job.failures.map(({ count }) => count));
  return html`<${Card} title="Failures by cause">
    <${Table} columns=${columns} rows=${job.failures} keyOf=${(group) => group.tasks[0]} />
    <footer>${others > 0 && html`<a href=${here({ tasks: "failed", cursor: null })}>${format.number(others)} more failed in other ways</a>`}</footer>
  <//>`;
}

export function Job({ name, query }) {
  const isId = /^\d{1,15}$/.test(name);
  const { data: job, error = !isId && `there is no job ${name}` } = useLive(isId && `/jobs/${name}`);
  const first = useRef(); // the task that is shown until one is chosen. It stays, whatever fails later
  first.current ??= job?.failures[0]?.tasks[0];
  if (!job) return html`<${Page} title="Job ${name}" above=${ABOVE}><${Card}><${Pending} error=${error} /><//><//>`;
  const words = [job.script, ...(job.command ?? ["Python calls"])].filter(Boolean);
  const facts = {
    Job: String(job.id),
    Owner: job.owner,
    ...(job.project && { Project: job.project }),
    Queue: job.queue,
    "Each task": format.request(job.request),
    Commit: job.commit && job.commit.slice(0, 12) + (job.is_dirty ? ", with changes" : ""),
    "From the cache": job.cached_tasks > 0 && format.counted(job.cached_tasks, "task"),
    Submitted: format.moment(job.submitted_at),
    ...(job.begin_at && { Begins: format.moment(job.begin_at) }),
    [job.ended_at ? "Ended" : "Outlook"]: html`${job.ended_at && `${format.ago(job.ended_at)}, `}<${Reason} text=${outlook(job)} />`,
  };
  // What describes a finished job is read once, and again if it is retried.
  const pace = { everyMs: job.ended_at ? 0 : 2000, when: job.ended_at };
  const pane = (listed) => {
    const task = query.task ?? (first.current ??= listed);
    return task !== undefined && html`<${Task} key=${String(task)} job=${job} number=${task} query=${query} pace=${pace} />`;
  };
  return html`
    <${Page} title=${[job.name, html`<${JobState} job=${job} />`]} above=${ABOVE} actions=${html`<${Actions} job=${job} />`}>
      <${Card}>
        <${Facts} facts=${facts} />
        <div class="inset"><${Progress} tasks=${job.tasks} /></div>
        <${StoredCode} job=${job} />
        <${Undelivered} job=${job} />
        <${Edits} job=${job} />
        ${words.length > 0 && !job.private && html`<pre class="command" title="In ${job.cwd}">${format.plain(job.command ? format.command(words) : words[0])}</pre>`}
      <//>
      ${!job.ended_at && !job.tasks.running && html`<${Why} id=${job.id} />`}
      ${!job.ended_at && job.tasks.total > 1 && html`<${Blocked} id=${job.id} />`}
      ${job.failures.length > 0 && html`<${Failures} job=${job} />`}
      ${job.tasks.total > 1 && !job.private && !job.results_expired && html`<${Results} job=${job} query=${query} />`}
      ${job.tasks.total > 1 && html`<${TaskGrid} job=${job} query=${query} pace=${pace} />`}
      <${Tasks} job=${job} query=${query} pace=${pace}>${pane}<//>
      ${job.started_at && html`<${Timeline} job=${job} pace=${pace} />`}
    <//>
  `;
}
