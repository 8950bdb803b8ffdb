import { useLive } from "../api.js";
import { Chart } from "../chart.js";
import * as format from "../format.js";
import { Card, Choices, Empty, JobLink, Page, Pending, Progress, Reason, Table, html } from "../parts.js";

const SPANS = { hour: "Hour", day: "Day", week: "Week", month: "Month" };
const RESOURCES = [["cpus", "CPUs", format.number], ["memory_bytes", "Memory", format.size], ["gpus", "GPUs", format.number]];
const COLOURS = 7;
const JOB = ["Job", (job) => html`<${JobLink} job=${job} />`];
const OWNER = ["Owner", (job) => job.owner, "wide"];

// The heaviest users get a colour each, and the rest share one.
function byUser(curves) {
  const ranked = curves.toSorted((a, b) => format.sum(b.cpus) - format.sum(a.cpus));
  const named = ranked.slice(0, COLOURS).sort((a, b) => a.user.localeCompare(b.user));
  const groups = named.map((curve, index) => ({ name: curve.user, tone: `user${index}`, curves: [curve] }));
  return ranked.length > COLOURS ? [...groups, { name: "others", tone: "cancelled", curves: ranked.slice(COLOURS) }] : groups;
}

function Use({ seen, span }) {
  const { data } = useLive("/overview/curves", { span }, { everyMs: 5000 });
  const users = byUser(data?.curves ?? []);
  const legend = users.map(({ name, tone }) => html`<span><i class="key ${tone}" />${name}</span>`);
  const shown = RESOURCES.filter(([key]) => key !== "gpus" || seen.capacity.gpus || data?.curves.some((c) => format.sum(c.gpus)));
  return html`
    <${Card} title="In use" aside=${html`<${Choices} name="span" label="Time span" choices=${SPANS} current=${span} />`}>
      <div class="charts">
        ${shown.map(([key, title, show]) => {
          const valuesOf = (curves) => data.starts.map((_, at) => format.sum(curves.map((curve) => curve[key][at])));
          const series = users.map((user) => ({ ...user, values: valuesOf(user.curves) }));
          const used = format.sum(Object.values(seen.held).map((amounts) => amounts[key]));
          return html`<div key=${key}>
            <h3>${title}</h3>
            <p class="figure"><b>${show(used)}</b> of ${show(seen.capacity[key])}</p>
            ${data && html`<${Chart} title=${title} starts=${data.starts} series=${series} capacity=${seen.capacity[key]} show=${show} binary=${key === "memory_bytes"} />`}
          </div>`;
        })}
      </div>
      <div class="legend">${legend}</div>
    <//>
  `;
}

const Tile = ({ href, title, value, note, alarm }) => html`
  <a class="card tile" href=${href}><h3>${title}</h3><b>${format.number(value)}</b><span class=${alarm ? "bad" : "faint"}>${note}</span></a>
`;

function Tiles({ seen: { jobs, tasks, nodes, held } }) {
  const others = Object.entries(nodes).filter(([state]) => state !== "up");
  return html`
    <div class="tiles">
      <${Tile} href="#/jobs?state=running" title="Running tasks" value=${tasks.running} note="from ${format.counted(Object.keys(held).length, "user")}" />
      <${Tile} href="#/jobs?state=waiting" title="Waiting tasks" value=${tasks.waiting} note="${format.counted(jobs.waiting + jobs.held, "job")} yet to start" />
      <${Tile} href="#/jobs?state=failing" title="Failed tasks" value=${tasks.failed} note="in unfinished jobs" />
      <${Tile} href="#/nodes" title="Nodes up" value=${nodes.up ?? 0} alarm=${nodes.lost || nodes.silent}
        note=${others.map(([state, count]) => `${count} ${state}`).join(", ") || (nodes.up ? "all of them" : "none has joined")} />
    </div>
  `;
}

export function Overview({ query }) {
  const { data: seen, error } = useLive("/overview");
  if (!seen) return html`<${Page} title="Overview"><${Pending} error=${error} /><//>`;
  const running = [
    JOB,
    OWNER,
    ["Tasks", (job) => html`<${Progress} tasks=${job.tasks} />`],
    ["Left", (job) => job.remaining_s >= 1 && format.duration(job.remaining_s), "number wide"],
  ];
  const waiting = [JOB, OWNER, ["Why", (job) => html`<${Reason} text=${job.message} />`, "prose"]];
  const list = (columns, rows) => html`<${Table} columns=${columns} rows=${rows} keyOf=${(job) => job.id} />`;
  return html`
    <${Page} title="Overview">
      <${Tiles} seen=${seen} />
      <${Use} seen=${seen} span=${Object.hasOwn(SPANS, query.span) ? query.span : "hour"} />
      <div class="pair">
        <${Card} title="Running" aside=${html`<a href="#/jobs?state=running">All running jobs</a>`}>
          ${seen.running.length
            ? list(running, seen.running)
            : html`<${Empty} title="Nothing is running">Start something with <code>rota run -- hostname</code><//>`}
        <//>
        <${Card} title="Waiting" aside=${html`<a href="#/jobs?state=waiting">All waiting jobs</a>`}>
          ${seen.waiting.length
            ? list(waiting, seen.waiting)
            : html`<${Empty} title="Nothing is waiting">A job that finds no room shows here, with the reason.<//>`}
        <//>
      </div>
    <//>
  `;
}
