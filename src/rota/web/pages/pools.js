import { Action, act } from "../actions.js";
import { useLive } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Empty, Facts, Meter, NodeLink, Page, Pending, Reason, Table, html } from "../parts.js";
import { caller } from "../state.js";

const SHOWN = 200;
const money = (amount) => amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

const MACHINES = [
  ["Machine", (machine) => (machine.joined_at ? html`<${NodeLink} name=${machine.node} />` : machine.node)],
  ["Stage", (machine) => html`<${Badge} state=${machine.stage} />`],
  ["For", (machine) => format.duration(Math.max(format.now() - machine.since, 1)), "number"],
  ["Type", (machine) => machine.shape?.type.name, "wide"],
  ["User", (machine) => machine.user, "wide"],
  ["Its engine says", (machine) => format.plain(machine.failure ?? machine.message), "prose faint wide"],
];

function Bans({ name, bans }) {
  const lift = ({ subject }) =>
    caller.get().admin && html`<${Action} label="Lift" about=${subject} run=${() => act("/bans/clear", { pool: name, subject }, `Lifted the ban on ${subject}`)} />`;
  const columns = [
    ["Banned", (ban) => ban.subject],
    ["Why", (ban) => `${format.plain(ban.why)} (${format.counted(ban.failures, "failure")})`, "prose"],
    ["Until", (ban) => format.moment(ban.until), "wide"],
    [html`<span class="unseen">Actions</span>`, lift, "number"],
  ];
  return html`<${Table} columns=${columns} rows=${bans} keyOf=${(ban) => ban.subject} />`;
}

function Pool({ pool: { spec, state, message, machines, nodes, bans, spent } }) {
  const [verb, done] = state === "paused" ? ["resume", "starts machines again"] : ["pause", "starts no more machines"];
  const aside = html`
    <${Badge} state=${state} />
    ${caller.get().admin &&
    html`<${Action} label=${format.sentence(verb)} about=${spec.name} run=${() => act(`/pools/${spec.name}/${verb}`, {}, `Pool ${spec.name} ${done}`)} />`}
  `;
  const facts = {
    Kind: spec.kind,
    Queue: spec.queue,
    Machines: spec.kind !== "ssh" && html`<${Meter} used=${machines.length} whole=${spec.max_machines} />`,
    "Nodes up": String(nodes),
    "Each machine": !spec.cloud && spec.cpus > 0 && format.request(spec),
    "Spent this month": spec.cloud && (spec.cloud.budget ? html`<${Meter} used=${spent} whole=${spec.cloud.budget} show=${money} />` : money(spent)),
  };
  return html`
    <${Card} title=${spec.name} aside=${aside}>
      <${Facts} facts=${facts} />
      <p class="inset faint">It <${Reason} text=${format.plain(message)} />.</p>
      ${bans.length > 0 && html`<${Bans} name=${spec.name} bans=${bans} />`}
      ${machines.length > 0 && html`<div class="tall"><${Table} columns=${MACHINES} rows=${machines.slice(0, SHOWN)} keyOf=${(machine) => machine.id} /></div>`}
      ${machines.length > SHOWN && html`<footer class="faint">and ${format.number(machines.length - SHOWN)} more</footer>`}
    <//>
  `;
}

export function Pools() {
  const { data, error } = useLive("/pools", {}, { everyMs: 3000 });
  const empty = html`
    <${Card}><${Empty} title="There are no pools">
      A pool brings machines from Slurm, Kubernetes or a cloud while jobs wait. Add one with <code>rota pools add hpc kind=slurm cpus=32</code>
    <//><//>
  `;
  return html`
    <${Page} title="Pools">
      ${!data ? html`<${Pending} error=${error} />` : !data.length ? empty : data.map((pool) => html`<${Pool} key=${pool.spec.name} pool=${pool} />`)}
    <//>
  `;
}
