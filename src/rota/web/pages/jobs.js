import { useLive } from "../api.js";
import * as format from "../format.js";
import { Card, Choices, Empty, JobLink, JobState, Page, Pending, Progress, Reason, Search, Table, html } from "../parts.js";
import { caller, here } from "../state.js";

const PAGE = 50;
const STATES = { "": "All", running: "Running", waiting: "Waiting", failing: "Failing", failed: "Failed", succeeded: "Succeeded", cancelled: "Cancelled" };

export function outlook(job) {
  if (job.ended_at && job.undelivered_files) return `${format.counted(job.undelivered_files, "file")} not yet delivered`;
  if (job.ended_at) return job.started_at ? `took ${format.duration(job.ended_at - job.started_at)}` : job.message;
  if (!job.tasks.running) return job.message;
  if (job.remaining_s >= 1) return `about ${format.duration(job.remaining_s)} left`;
  return `running for ${format.duration(Math.max(format.now() - job.started_at, 1))}`;
}

const COLUMNS = [
  ["Owner", (job) => html`<a class="quiet" href=${here({ user: job.owner, before: null })}>${job.owner}</a>`, "wide"],
  ["State", (job) => html`<${JobState} job=${job} />`],
  ["Tasks", (job) => html`<${Progress} tasks=${job.tasks} />`],
  ["Outlook", (job) => html`<${Reason} text=${outlook(job)} />`, "prose wide"],
  ["Each task", (job) => format.request(job.request), "faint wide"],
  ["Submitted", (job) => html`<time title=${format.moment(job.submitted_at)}>${format.ago(job.submitted_at)}</time>`, "number faint wide"],
];

export function Jobs({ query: { q, state = "", user = "", before } }) {
  const failing = state === "failing" || null;
  const states = failing ? ["waiting", "held", "running"] : state === "waiting" ? ["waiting", "held"] : state;
  const { data, error } = useLive("/jobs", { search: q?.trim(), states, failing, user, before, limit: PAGE + 1 });
  const [, id, task] = q?.trim().match(/^(\d+)\.(\d+)$/) ?? [];
  const columns = [["Job", (job) => html`<${JobLink} job=${job} task=${job.id === Number(id) ? task : null} />`], ...COLUMNS];
  const owners = { "": "Everyone", [caller.get().name]: "Mine", ...(user && user !== caller.get().name && { [user]: user }) };
  const empty =
    q || state || user || before
      ? html`<${Empty} title="No job matches"><a href="#/jobs">Show all jobs</a><//>`
      : html`<${Empty} title="No jobs yet">Submit one with <code>rota submit job.sh</code> or <code>rota run -- hostname</code><//>`;
  return html`
    <${Page} title="Jobs">
      <div class="filters">
        <${Search} label="Search by name, owner or id" clearing=${{ before: null }} />
        <${Choices} name="state" label="State" choices=${STATES} current=${state} clearing=${{ before: null }} />
        <${Choices} name="user" label="Owner" choices=${owners} current=${user} clearing=${{ before: null }} />
      </div>
      <${Card}>
        ${!data ? html`<${Pending} error=${error} />` : !data.length ? empty : html`<${Table} columns=${columns} rows=${data.slice(0, PAGE)} keyOf=${(job) => job.id} />`}
        <footer>
          ${before && html`<a href=${here({ before: null })}>← Newest</a>`}
          ${data?.length > PAGE && html`<a class="next" href=${here({ before: data[PAGE - 1].id })}>Older →</a>`}
        </footer>
      <//>
    <//>
  `;
}
