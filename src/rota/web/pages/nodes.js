import { Action, TaskActions, act } from "../actions.js";
import { useLive } from "../api.js";
import * as format from "../format.js";
import { Badge, Bar, Card, Empty, Facts, Meter, NodeLink, Page, Pending, Reason, Search, Table, html } from "../parts.js";
import { here, mayChange, question } from "../state.js";

const PAGE = 100;
const ORDER = new Intl.Collator("en", { numeric: true });
const change = (node, body, done) => act("/nodes", { nodes: [node.name], ...body }, done);
const labelsOf = (node) => Object.entries(node.labels).map(([key, value]) => (value ? `${key}=${value}` : key));
const holders = (node) => Object.entries(node.held_by).map(([user, cpus]) => `${user} ${cpus}`).join(", ");
const windowOf = ({ starts_at, ends_at, reason }) => `${reason ?? "maintenance"}: ${format.moment(starts_at)}, for ${format.duration(ends_at - starts_at)}`;
const Cpus = ({ node }) => html`<${Meter} used=${node.cpus_used} whole=${node.cpus} />`;
const Memory = ({ node }) => html`<${Meter} used=${node.memory_used_bytes} whole=${node.memory_bytes} show=${format.size} />`;

const Gpus = ({ node }) => html`
  <div class="gpus">
    ${node.gpus.map(({ name, used, busy_outside }) => {
      const label = `${name}: ${busy_outside ? "used by another program" : `${format.percent(used)} booked`}`;
      return html`<${Bar} whole=${1} label=${label} parts=${[busy_outside ? [1, "held"] : [used, "running"]]} />`;
    })}
  </div>
`;

function Drain({ node }) {
  if (!mayChange(node.owner)) return null;
  return node.drained || ["drained", "benched"].includes(node.state) || (node.state === "draining" && !node.windows.length)
    ? html`<${Action} label="Resume" about=${node.name} run=${() => change(node, { drain: "no" }, `${node.name} is resumed`)} />`
    : html`<${Action} label="Drain" about=${node.name} run=${() => change(node, { drain: "gently" }, `${node.name} starts no more tasks`)} />`;
}

const State = ({ node }) => html`
  <span title=${node.message}><${Badge} state=${node.state} /></span>
  ${[node.drain_reason, ...node.windows.slice(0, 1).map(windowOf)].filter(Boolean).map((text) => html`<div class="faint"><bdi>${text}</bdi></div>`)}
`;

const COLUMNS = [
  ["Node", (node) => html`<${NodeLink} name=${node.name} />`],
  ["State", (node) => html`<${State} node=${node} />`, "prose"],
  ["CPUs", (node) => html`<${Cpus} node=${node} />`],
  ["Memory", (node) => html`<${Memory} node=${node} />`, "wide"],
  ["GPUs", (node) => html`<${Gpus} node=${node} />`, "wide"],
  ["Other load", (node) => node.load !== null && format.number(node.load, 1), "number wide"],
  ["Running for", holders, "prose wide"],
  ["Queue", (node) => node.queues.join(", "), "faint wide"],
  [html`<span class="unseen">Actions</span>`, (node) => html`<${Drain} node=${node} />`, "number wide"],
];

export function Nodes({ query: { q = "", page = 0 } }) {
  const { data, error } = useLive("/nodes", {}, { everyMs: 3000 });
  const words = q.toLowerCase().split(/\s+/);
  const textOf = (node) => [node.name, node.state, node.drain_reason, ...node.queues, node.pool, holders(node), ...labelsOf(node)].join(" ").toLowerCase();
  const found = data?.filter((node) => words.every((word) => textOf(node).includes(word)));
  found?.sort((a, b) => ORDER.compare(a.name, b.name));
  const first = found?.length > page * PAGE ? page * PAGE : 0;
  const empty = q
    ? html`<${Empty} title="No node matches"><a href="#/nodes">Show all nodes</a><//>`
    : html`<${Empty} title="No node has joined">Run <code>rota agent</code> here, or <code>rota nodes token</code> to join another machine.<//>`;
  return html`
    <${Page} title="Nodes">
      <div class="filters"><${Search} label="Search by name, state, label or user" clearing=${{ page: null }} /></div>
      <${Card}>
        ${!found ? html`<${Pending} error=${error} />` : !found.length ? empty : html`<${Table} columns=${COLUMNS} rows=${found.slice(first, first + PAGE)} keyOf=${(node) => node.name} />`}
        <footer>
          ${first > 0 && html`<a href=${here({ page: page - 1 })}>← Previous</a>`}
          ${found?.length > first + PAGE && html`<a class="next" href=${here({ page: first / PAGE + 1 })}>Next →</a>`}
        </footer>
      <//>
    <//>
  `;
}

function SetCpus({ node }) {
  function submit(event) {
    event.preventDefault();
    const cpus = event.target.elements.cpus.valueAsNumber;
    const go = () => change(node, { cpus }, cpus ? `${node.name} offers ${format.counted(cpus, "CPU")}` : `${node.name} offers what its agent does`);
    const text = `${node.name}'s agent offers ${format.counted(node.agent_cpus, "CPU")}. Let it run tasks for ${format.number(cpus)}?`;
    if (cpus > node.agent_cpus) question.set({ text, label: "Set CPUs", go });
    else go();
  }
  return html`
    <form onSubmit=${submit}>
      <input name="cpus" type="number" min="0" required aria-label="CPUs to offer" title="0 goes back to what its agent offers" placeholder=${node.cpus} />
      <button>Set CPUs</button>
    </form>
  `;
}

const TASKS = [
  ["Task", (task) => html`<a class="job" href="#/jobs/${task.job}?task=${task.task}"><span class="faint">${task.job}.${task.task}</span> <bdi>${task.name}</bdi></a>`],
  ["Values", (task) => format.values(task.parameters), "prose faint wide"],
  ["Owner", (task) => task.owner, "wide"],
  ["CPUs", (task) => task.cpus, "number wide"],
  ["GPUs", (task) => task.gpus || "", "number wide"],
  ["Time", (task) => format.duration(Math.max(format.now() - task.started_at, 1)), "number"],
  [html`<span class="unseen">Actions</span>`, (task) => html`<div class="actions"><${TaskActions} ...${task} state="running" /></div>`, "number"],
];

export function Node({ name }) {
  const { data: nodes, error } = useLive("/nodes", {}, { everyMs: 3000 });
  const { data: tasks } = useLive("/running", { node: name, limit: 1000 });
  const [node, above] = [nodes?.find((each) => each.name === name), ["Nodes", "#/nodes"]];
  if (!node) return html`<${Page} title=${name} above=${above}><${Card}><${Pending} error=${error ?? (nodes && `there is no node ${name}`)} /><//><//>`;
  const facts = {
    CPUs: html`<${Cpus} node=${node} />`,
    Memory: html`<${Memory} node=${node} />`,
    [node.gpus[0]?.name ?? "GPUs"]: node.gpus.length > 0 && html`<${Gpus} node=${node} />`,
    "Other load": node.load !== null && format.counted(Number(node.load.toFixed(1)), "CPU"),
    "Booked disk": node.disk_bytes > 0 && `${format.size(node.disk_used_bytes)} of ${format.size(node.disk_bytes)}`,
    "Free disk": node.free_disk_bytes > 0 && format.size(node.free_disk_bytes),
    Queue: node.queues.join(", "),
    Pool: node.pool,
    "Runs jobs of": node.owner ?? "everyone",
    Maintenance: node.windows.map(windowOf).join("; "),
    Labels: labelsOf(node).join(", "),
  };
  const actions = mayChange(node.owner) && html`<${SetCpus} node=${node} /><${Drain} node=${node} />`;
  return html`
    <${Page} title=${[name, html`<${Badge} state=${node.state} />`]} above=${above} actions=${actions}>
      <${Card}><${Facts} facts=${facts} />${node.message && html`<p class="inset faint"><${Reason} text=${node.message} /></p>`}<//>
      <${Card} title="Running tasks">
        ${tasks?.length
          ? html`<${Table} columns=${TASKS} rows=${tasks} keyOf=${(task) => task.slot} />`
          : html`<${Empty} title="Nothing runs here">Aim a job at it with <code>rota run --node ${name} -- hostname</code><//>`}
      <//>
    <//>
  `;
}
