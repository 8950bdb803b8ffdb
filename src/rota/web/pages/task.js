// One task: how an attempt ended, and its output as it is written.
import { useEffect, useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { TaskActions } from "../actions.js";
import { Refusal, repeat, request, useLive } from "../api.js";
import * as format from "../format.js";
import { Badge, Card, Choices, Empty, Facts, NodeLink, Pending, html } from "../parts.js";
import { took } from "./tasks.js";

const LINES = 1000;
const KEPT = 400_000; // characters

function append(parts, pieces, decoders) {
  parts = [...parts];
  for (const { stream, data } of pieces) {
    const text = decoders[stream].decode(Uint8Array.from(atob(data), (c) => c.charCodeAt(0)), { stream: true });
    parts.push({ stream, text: (parts.at(-1)?.stream === stream ? parts.pop().text : "").concat(text).slice(-KEPT) });
  }
  let room = KEPT;
  return parts.slice(Math.max(parts.findLastIndex(({ text }) => (room -= text.length + 50) < 0), 0));
}

// As on a terminal, a progress bar overwrites its line.
const settled = (text) => format.plain(text.split(/\r*\n/).map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));

function Output({ job, task, attempt, live }) {
  const [[parts, setParts], [error, setError], box, atEnd] = [useState(null), useState(null), useRef(), useRef(true)];
  useEffect(() => {
    const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
    let [cursor, seen] = [undefined, []];
    return repeat(async (isStopped) => {
      try {
        const page = await (live
          ? request(`/jobs/${job}/output/live`, cursor ? { task, cursor } : { task, tail: LINES })
          : request(`/jobs/${job}/output`, { task, attempt, tail: LINES }));
        seen = append(seen, page.pieces.filter((piece) => piece.attempt === attempt), decoders);
        cursor = page.cursor;
        if (!isStopped()) setParts(seen);
        return Boolean(live && cursor);
      } catch (refusal) {
        if (!(refusal instanceof Refusal)) return true;
        setError(refusal.message);
        return false;
      }
    }, 1000);
  }, [live]);
  useLayoutEffect(() => void (atEnd.current && box.current?.scrollTo(0, box.current.scrollHeight)), [parts]);
  if (error || !parts) return html`<${Pending} error=${error} />`;
  if (!parts.length) return html`<${Empty} title=${live ? "No output yet" : "It wrote nothing"}>Output that a job sends to files does not show here.<//>`;
  const follow = ({ target }) => (atEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 30);
  return html`<pre class="log" role="log" aria-label="Output" aria-live="off" tabindex="0" ref=${box} onScroll=${follow}>${parts.map(
    ({ stream, text }) => html`<span class=${stream}>${settled(text)}</span>`,
  )}</pre>`;
}

export function Task({ job, number, query, pace }) {
  const { data: task, error } = useLive(`/jobs/${job.id}/tasks/${/^\d+$/.test(number) ? number : 0}`, {}, pace);
  const anchor = useRef();
  useEffect(() => void (query.task && anchor.current?.parentNode.scrollIntoView({ block: "nearest" })), [query.task, Boolean(task)]);
  const title = `Task ${job.id}.${number}`;
  if (!task) return html`<${Card} title=${title}><${Pending} error=${error} /><//>`;
  const shown = task.attempts.find(({ attempt }) => String(attempt) === query.attempt) ?? task.attempts.at(-1);
  const attempts = Object.fromEntries(task.attempts.slice(-8).map(({ attempt }) => [attempt, `Attempt ${attempt}`]));
  const aside = html`
    ${task.attempts.length > 1 && html`<${Choices} name="attempt" label="Attempt" choices=${attempts} current=${String(shown.attempt)} clearing=${{ task: number }} />`}
    <${Badge} state=${task.state} />
    ${job.tasks.total > 1 && html`<${TaskActions} job=${job.id} owner=${job.owner} task=${task.task} state=${task.state} />`}
  `;
  if (!shown) return html`<${Card} title=${title} aside=${aside}><${Empty} title="It has not started">Its output will show here as it is written.<//><//>`;
  const facts = {
    Node: html`<${NodeLink} name=${shown.node} />`,
    Started: format.clock(shown.started_at),
    Time: took(shown),
    "CPU time": shown.cpu_s !== null && format.duration(shown.cpu_s),
    "Peak memory": shown.peak_memory_bytes > 0 && format.size(shown.peak_memory_bytes),
  };
  return html`
    <${Card} title=${title} aside=${aside}>
      <div ref=${anchor}><${Facts} facts=${facts} /></div>
      ${shown.cause && shown.cause !== "success" && html`<p class="verdict">${format.plain(shown.message)}</p>`}
      ${job.private
        ? html`<${Empty} title="Its output is private">Only ${job.owner} and admins may read it.<//>`
        : html`<${Output} key=${shown.attempt} job=${job.id} task=${task.task} attempt=${shown.attempt} live=${!shown.cause} />`}
    <//>
  `;
}
