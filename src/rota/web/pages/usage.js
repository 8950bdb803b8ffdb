import { useLive } from "../api.js";
import * as format from "../format.js";
import { Bar, Card, Empty, Page, Pending, Table, html } from "../parts.js";
import { queryOf } from "../state.js";

const DAY_S = 86400;

export function Usage() {
  const { data, error } = useLive("/overview", {}, { everyMs: 5000 });
  const since = (Math.floor(format.now() / DAY_S) - 30) * DAY_S;
  const month = useLive("/usage", {}, { everyMs: 0, body: { periods: [[null, since]] } }).data;
  const totals = new Map(month?.map((row) => [row.user, row]));
  const users = (data?.users ?? []).filter((user) => user.usage_cpu_hours > 0 || user.held.waiting_jobs || user.held.cpus);
  const [weights, usage] = ["weight", "usage_cpu_hours"].map((key) => format.sum(users.map((user) => user[key])));
  const rows = users.map((user) => ({ ...user, fair: user.weight / weights, part: user.usage_cpu_hours / (usage || 1) }));
  rows.sort((a, b) => a.part / a.fair - b.part / b.fair);
  const most = 1.05 * Math.max(...rows.flatMap((row) => [row.part, row.fair]));

  function share({ part, fair }) {
    const label = `${format.percent(part)} used, ${format.percent(fair)} is fair`;
    const parts = [[Math.min(part, fair), "running"], [part - fair, "held"]];
    return html`<div class="measure share"><${Bar} whole=${most} mark=${fair} label=${label} parts=${parts} /><span>${label}</span></div>`;
  }
  const total = (key) => (user) => month && format.number(totals.get(user.name)?.[key] ?? 0, 1);
  const spent = (user) => format.number(user.spent) + (user.budget ? ` of ${format.number(user.budget)}` : "");
  const columns = [
    ["User", (user) => html`<a href="#/jobs${queryOf({ user: user.name })}">${user.name}</a>`],
    ["Recent usage against fair share", share, "prose"],
    ["Weight", (user) => format.number(user.weight), "number wide"],
    ["CPUs now", (user) => format.number(user.held.cpus), "number"],
    ["GPUs now", (user) => format.number(user.held.gpus), "number wide"],
    ["Waiting jobs", (user) => format.number(user.held.waiting_jobs), "number wide"],
    ["CPU hours, 30 d", total("cpu_hours"), "number wide"],
    ["GPU hours, 30 d", total("gpu_hours"), "number wide"],
    ...(rows.some((user) => user.spent || user.budget) ? [["Spent this month", spent, "number wide"]] : []),
  ];
  return html`
    <${Page} title="Usage">
      <${Card}>
        ${!data
          ? html`<${Pending} error=${error} />`
          : rows.length
            ? html`<${Table} columns=${columns} rows=${rows} keyOf=${(user) => user.name} />
                <footer class="faint">The mark is each person's fair share, by weight. In a fair queue, whoever is higher in this list goes first.</footer>`
            : html`<${Empty} title="Nobody has used a shared node">
                Usage counts on nodes that run everyone's jobs. <code>rota usage</code> reports on all nodes.
              <//>`}
      <//>
    <//>
  `;
}
