// A job's results: a table to sort and filter, and a plot of what the filter leaves.
import { useEffect, useMemo, useState } from "../vendor/hooks.js";
import { Refusal, repeat, request } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Choices, Empty, Pending, Search, Table, html } from "../parts.js";
import { cellsOf, matches, sorted, unknownColumn } from "../rows.js";
import { here } from "../state.js";
import { Plot } from "./plot.js";

const MOST_TASKS = 20_000;
const PAGE = 25;
const STATES = { "": "All", succeeded: "Succeeded", failed: "Failed" };
const TITLES = new Map([["elapsed_s", "took"], ["peak_memory_bytes", "memory"]]);

async function read(job) {
  const rows = [];
  let cursor = 0;
  while (cursor !== null && cursor < MOST_TASKS) {
    const page = await request(`/jobs/${job}/results`, { cursor });
    rows.push(...page.rows);
    cursor = page.cursor;
  }
  // After the rows, so that none has a name which the columns lack.
  const { columns } = await request(`/jobs/${job}/results/columns`, { stop: rows.length });
  return { columns, rows: rows.map((row) => cellsOf(row, columns)), isCut: cursor !== null };
}

function useResults({ id, ended_at }) {
  const [seen, see] = useState({});
  useEffect(
    () =>
      repeat(async (isStopped) => {
        try {
          const data = await read(id);
          if (!isStopped()) see({ data });
          return !ended_at;
        } catch (error) {
          if (error instanceof Refusal) see({ error: error.message });
        }
      }, 3000),
    [ended_at],
  );
  return seen;
}

function show(value, { name, source }) {
  if (value === null) return "";
  if (name === "task") return html`<a href=${here({ task: value, attempt: null })}>${value}</a>`;
  if (name === "state") return html`<${Badge} state=${value} />`;
  if (name === "elapsed_s") return format.duration(value);
  if (name === "peak_memory_bytes") return format.size(value);
  return source === "reported" ? format.score(value) : format.plain(String(value));
}

function Heading({ name, sort }) {
  const arrow = sort === name ? " ↑" : sort === `-${name}` && " ↓";
  const next = sort === name ? `-${name}` : name;
  return html`<a class="quiet" href=${here({ sort: next, row: null })}>${format.plain(TITLES.get(name) ?? name)}${arrow}</a>`;
}

export function Results({ job, query }) {
  const { q = "", only = "", sort = "", row = 0 } = query;
  const { data, error } = useResults(job);
  const rows = useMemo(() => {
    if (!data) return [];
    const wanted = matches(q, data.columns);
    return sorted(data.rows.filter((cells) => (!only || cells[1] === only) && wanted(cells)), data.columns, sort);
  }, [data, q, only, sort]);
  if (!data) return error && html`<${Card} title="Results"><${Pending} error=${error} /><//>`;
  if (data.columns.every(({ source }) => source === "task")) return null;
  const first = Number(row) > 0 && Number(row) < rows.length ? Math.floor(row) : 0;
  const columns = data.columns.map((column, index) => [
    html`<${Heading} name=${column.name} sort=${sort} />`,
    (cells) => show(cells[index], column),
    column.is_number && index > 0 ? "number" : "value",
  ]);
  const unknown = unknownColumn(q, data.columns);
  const aside = html`<a href="/api/v1/jobs/${job.id}/results/csv" download>Download CSV</a>`;
  return html`
    <${Card} title="Results" aside=${aside}>
      <div class="inset filters">
        <${Search} label="Filter, like lr=0.1 loss<0.5" clearing=${{ row: null }} />
        <${Choices} name="only" label="Results' state" choices=${STATES} current=${only} clearing=${{ row: null }} />
      </div>
      ${data.isCut &&
      html`<p class="inset faint">
        These are the first ${format.number(data.rows.length)} of ${format.number(job.tasks.total)} tasks. The download has all, and so does <code>rota results ${job.id} --sort COLUMN</code>
      </p>`}
      ${rows.length
        ? html`<${Table} columns=${columns} rows=${rows.slice(first, first + PAGE)} keyOf=${(cells) => String(cells[0])} chosen=${query.task} />`
        : html`<${Empty} title="No task matches">${unknown && `There is no column ${unknown}, only ${data.columns.map(({ name }) => format.plain(name)).join(", ")}.`}<//>`}
      <footer>
        ${first > 0 && html`<a href=${here({ row: Math.max(first - PAGE, 0) || null })}>← Previous</a>`}
        ${rows.length > first + PAGE && html`<a class="next" href=${here({ row: first + PAGE })}>${format.number(rows.length - first - PAGE)} more →</a>`}
      </footer>
    <//>
    <${Plot} columns=${data.columns} rows=${rows} query=${query} />
  `;
}
