// A page of a job's tasks, beside the one that is chosen.
import { useLive } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Choices, Empty, NodeLink, Pending, Table, html } from "../parts.js";
import { here } from "../state.js";

const STATES = { "": "All", running: "Running", failed: "Failed", succeeded: "Done", waiting: "Waiting" };

export const took = (attempt) => format.duration(attempt.wall_s ?? Math.max(format.now() - attempt.started_at, 1));

const COLUMNS = [
  ["Task", ({ first, last }) => html`<a href=${here({ task: first, attempt: null })}>${first}${last > first && `–${last}`}</a>`],
  ["State", (row) => html`<${Badge} state=${row.stopping ? "stopping" : row.state} />`],
  ["Values", (row) => format.values(row.parameters), "prose faint"],
  ["Node", ({ attempt }) => attempt && html`<${NodeLink} name=${attempt.node} />`],
  ["Time", ({ attempt }) => attempt && took(attempt), "number"],
];

// `children` shows one task, and is told which to take if none is chosen.
export function Tasks({ job, query: { tasks: state = "", cursor, task }, pace, children }) {
  const states = state === "waiting" ? ["waiting", "held"] : state;
  const { data, error } = useLive(`/jobs/${job.id}/tasks`, { states, cursor, limit: 50 }, pace);
  const first = (data?.tasks.find((row) => row.state === "running") ?? data?.tasks[0])?.first;
  if (job.tasks.total === 1) return children(first);
  const choices = html`<${Choices} name="tasks" label="Tasks' state" choices=${STATES} current=${state} clearing=${{ cursor: null }} />`;
  return html`
    <div class="pair uneven">
      <${Card} title="List" aside=${choices}>
        <div class="tall">
          ${!data
            ? html`<${Pending} error=${error} />`
            : data.tasks.length
              ? html`<${Table} columns=${COLUMNS.filter(([title]) => title !== "Values" || data.tasks.some((row) => format.values(row.parameters)))} rows=${data.tasks} keyOf=${(row) => String(row.first)} chosen=${task} />`
              : html`<${Empty} title="No such tasks${data.cursor ? " so far" : ""}" />`}
        </div>
        <footer>
          ${cursor && html`<a href=${here({ cursor: null })}>← First</a>`}
          ${data?.cursor && html`<a class="next" href=${here({ cursor: data.cursor })}>Next →</a>`}
        </footer>
      <//>
      ${children(first)}
    </div>
  `;
}
