// One task: what it was given, and how an attempt ended.
import { useEffect, useRef } from "../vendor/hooks.js";
import { TaskActions } from "../actions.js";
import { useLive } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Choices, Empty, Facts, NodeLink, Pending, html } from "../parts.js";
import { replaceHere } from "../state.js";
import { Output } from "./output.js";
import { took } from "./tasks.js";

function Given({ task }) {
  const runs = task.command ? format.command(task.command) : task.function && `${task.function}(${format.values(task.parameters, ", ")})`;
  const facts = {
    Values: task.command && format.values(task.parameters),
    Reported: format.values(task.reported) || format.plain(task.report_error ?? ""),
    "Started after an edit of": format.plain(task.edited.join(", ")),
  };
  return html`${Object.values(facts).some(Boolean) && html`<${Facts} facts=${facts} />`}${runs && html`<pre class="command">${format.plain(runs)}</pre>`}`;
}

// An attempt that was chosen gives way to a new one, or its failure would stand under the new state.
function useNewAttempts(count, chosen) {
  const known = useRef();
  useEffect(() => {
    if (chosen && count > known.current) replaceHere({ attempt: null });
    known.current = count;
  }, [count]);
}

export function Task({ job, number, query, pace }) {
  const isNumber = /^\d{1,15}$/.test(number);
  const { data: task, error } = useLive(isNumber && `/jobs/${job.id}/tasks/${number}`, {}, pace);
  const anchor = useRef();
  useEffect(() => void (query.task && anchor.current?.parentNode.scrollIntoView({ block: "nearest" })), [query.task, Boolean(task)]);
  useNewAttempts(task?.attempts.length, query.attempt);
  const title = `Task ${job.id}.${number}`;
  if (!task) return html`<${Card} title=${title}><${Pending} error=${isNumber ? error : `job ${job.id} has no task ${number}`} /><//>`;
  const shown = task.attempts.find(({ attempt }) => String(attempt) === query.attempt) ?? task.attempts.at(-1);
  const attempts = Object.fromEntries(task.attempts.slice(-8).map(({ attempt }) => [attempt, `Attempt ${attempt}`]));
  const aside = html`
    ${task.attempts.length > 1 && html`<${Choices} name="attempt" label="Attempt" choices=${attempts} current=${String(shown.attempt)} clearing=${{ task: number }} />`}
    <${Badge} state=${task.state} />
    ${job.tasks.total > 1 && job.can_run && html`<${TaskActions} job=${job.id} owner=${job.owner} task=${task.task} state=${task.state} />`}
  `;
  if (!shown) {
    const why = task.message ? format.sentence(task.message) : !task.cached && "Its output will show here as it is written.";
    return html`
      <${Card} title=${title} aside=${aside}>
        <div ref=${anchor}><${Given} task=${task} /></div>
        <${Empty} title=${task.cached ? "Its result came from the cache" : "It has not started"}>${why}<//>
      <//>
    `;
  }
  const facts = {
    Node: html`<${NodeLink} name=${shown.node} />`,
    Started: format.clock(shown.started_at),
    Time: took(shown),
    "CPU time": shown.cpu_s !== null && format.duration(shown.cpu_s),
    "Peak memory": shown.peak_memory_bytes > 0 && format.size(shown.peak_memory_bytes),
  };
  const isEarlier = shown !== task.attempts.at(-1) || (shown.cause && !format.isFinished(task.state));
  const since = isEarlier && `This is attempt ${shown.attempt}, an earlier one. `;
  return html`
    <${Card} title=${title} aside=${aside}>
      <div ref=${anchor}><${Facts} facts=${facts} /></div>
      <${Given} task=${task} />
      ${shown.cause && shown.cause !== "success" && html`<p class="verdict">${since}${format.plain(shown.message)}</p>`}
      ${job.private
        ? html`<${Empty} title="Its output is private">Only ${job.owner} and admins may read it.<//>`
        : html`<${Output} key=${shown.attempt} job=${job.id} task=${task.task} attempt=${shown.attempt} live=${!shown.cause} files=${task.output_files} />`}
    <//>
  `;
}
