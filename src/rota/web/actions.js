// Buttons that change something, the question before, and the word after.
import { useEffect, useRef, useState } from "./vendor/hooks.js";
import { request } from "./api.js";
import * as format from "./format.js";
import { html } from "./parts.js";
import { changes, mayChange, question, toast } from "./state.js";

export async function act(path, body, done) {
  try {
    const answer = await request(path, {}, body);
    toast.set({ text: typeof done === "function" ? done(answer) : done });
  } catch (error) {
    toast.set({ text: format.sentence(error.message), failed: true });
  }
  changes.set(changes.get() + 1);
}

// With `sure`, it asks first.
export function Action({ label, about, run, sure, kind }) {
  const [busy, setBusy] = useState(false);
  async function go() {
    setBusy(true);
    await run();
    setBusy(false);
  }
  const click = () => busy || (sure ? question.set({ text: sure, label, go }) : go());
  return html`<button class=${kind} aria-label=${about && `${label} ${about}`} aria-disabled=${busy} onClick=${click}>${label}</button>`;
}

export async function retry(job, task, cancelled) {
  const [path, key] = [`/jobs/${job}/retry`, crypto.getRandomValues(new Uint32Array(4)).join("-")];
  // If there is no plan, the retry itself says why.
  const plan = await request(path, task === null ? { cancelled } : { task, cancelled }).catch(() => null);
  const others = plan?.steps.map((step) => step.job).filter((id) => id !== job) ?? [];
  const chain = others.length ? `, with the stored code of ${others.length > 1 ? "jobs" : "job"} ${others.join(", ")} of its chain` : "";
  return act(path, { key, task, cancelled }, (count) => `${format.counted(count, "task")} will run again${chain}`);
}

export function TaskActions({ job, owner, task, state }) {
  if (!mayChange(owner) || state === "succeeded") return null;
  const about = `task ${job}.${task}`;
  if (format.isFinished(state)) {
    return html`<${Action} label="Retry" about=${about} run=${() => retry(job, task, state === "cancelled")} />`;
  }
  const button = (label, verb, sure) => html`
    <${Action} label=${label} about=${about} sure=${sure} run=${() => act(`/jobs/${job}/${verb}`, { task }, `Stopping ${about}`)} />
  `;
  return [
    state === "running" && button("Requeue", "requeue", `Stop ${about}, and run it again from its start?`),
    button("Cancel", "cancel", `Cancel ${about}?`),
  ];
}

export function Question() {
  const [asked, dialog] = [question.use(), useRef()];
  useEffect(() => (asked ? dialog.current.showModal() : dialog.current.close()), [asked]);
  function agree() {
    question.set(null);
    asked.go();
  }
  return html`
    <dialog ref=${dialog} aria-labelledby="question" onClose=${() => question.set(null)}>
      <p id="question">${asked?.text}</p>
      <div class="actions">
        <button autofocus onClick=${() => question.set(null)}>Leave it</button>
        <button class="danger" onClick=${agree}>Yes, ${asked?.label.replace(/^./, (first) => first.toLowerCase())}</button>
      </div>
    </dialog>
  `;
}

export function Toast() {
  const said = toast.use();
  useEffect(() => {
    const timer = setTimeout(() => toast.set(null), said?.failed ? 12000 : 5000);
    return () => clearTimeout(timer);
  }, [said]);
  return html`<div role="status">${said && html`<div class="toast ${said.failed ? "alarm" : ""}">${said.text}</div>`}</div>`;
}
