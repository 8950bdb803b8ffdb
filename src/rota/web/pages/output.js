// An attempt's output: its end, as it is written, and as much before that as is asked for.
import { useEffect, useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { Refusal, repeat, request } from "../api.js";
import * as format from "../format.js";
import { Empty, Pending, html } from "../parts.js";

const FOLLOWED_WINDOWS = 200;
const FOLLOWED_BYTES = 300_000;

const bytesOf = (data) => Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
const sizeOf = (window) => format.sum(window.pieces.map(({ data }) => data.length));

// As on a terminal, a progress bar overwrites its line.
const settled = (text) => format.plain(text.split(/\r*\n/).map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));

function partsOf(windows) {
  const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  const parts = [];
  for (const { stream, data } of windows.flatMap(({ pieces }) => pieces)) {
    const text = decoders[stream].decode(bytesOf(data), { stream: true });
    parts.push({ stream, text: (parts.at(-1)?.stream === stream ? parts.pop().text : "") + text });
  }
  // The first line may have begun earlier.
  if (windows[0].is_cut) parts[0].text = parts[0].text.replace(/^[^\n]*\n(?!$)/, "");
  return parts;
}

// A view that follows the end skips what it cannot keep up with, and lets its beginning go.
function followed(windows, latest) {
  if (!latest.pieces.length) return windows;
  const all = latest.is_cut ? [latest] : [...windows, latest];
  let room = FOLLOWED_BYTES;
  const first = Math.max(all.findLastIndex((window) => (room -= sizeOf(window)) < 0), all.length - FOLLOWED_WINDOWS, 0);
  return first ? [{ ...all[first], is_cut: true }, ...all.slice(first + 1)] : all;
}

function Elsewhere({ files, title }) {
  const paths = format.plain([...new Set(Object.values(files))].join(" and "));
  if (title) return html`<${Empty} title=${paths ? `Its output goes to ${paths}` : title} />`;
  return paths && html`<span>Its ${Object.keys(files).join(" and ")} goes to ${paths}.</span>`;
}

export function Output({ job, task, attempt, live, files }) {
  const path = `/jobs/${job}/tasks/${task}/output`;
  const [windows, setWindows] = useState(null);
  const [error, setError] = useState(null);
  const box = useRef();
  const shown = useRef([]);
  const atEnd = useRef(true);
  const heightBefore = useRef(null); // while earlier output is being put in
  const show = (next) => setWindows((shown.current = next));
  useEffect(
    () =>
      repeat(async (isStopped) => {
        if (!atEnd.current) return true; // someone is reading
        try {
          const latest = await request(path, { attempt, after: shown.current.at(-1)?.last });
          if (isStopped() || !atEnd.current) return true;
          show(followed(shown.current, latest));
          return live;
        } catch (refusal) {
          if (refusal instanceof Refusal) setError(refusal.message);
          return !(refusal instanceof Refusal);
        }
      }, 1000),
    [live],
  );
  useLayoutEffect(() => {
    const log = box.current;
    if (log && heightBefore.current !== null) log.scrollTop += log.scrollHeight - heightBefore.current;
    else if (log && atEnd.current) log.scrollTo(0, log.scrollHeight);
    heightBefore.current = null;
  }, [windows]);
  async function showEarlier() {
    const [oldest] = shown.current;
    atEnd.current = false;
    const earlier = await request(path, { attempt, before: oldest.first }).catch(() => null);
    if (!earlier || shown.current[0] !== oldest) return;
    box.current.scrollTop = 0;
    heightBefore.current = box.current.scrollHeight;
    show([earlier, ...shown.current]);
  }
  if (error || !windows) return html`<${Pending} error=${error} />`;
  if (!windows.length) return html`<${Elsewhere} files=${files} title=${live ? "No output yet" : "It wrote nothing"} />`;
  const follow = ({ target }) => (atEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 30);
  return html`
    <div class="inset aside">
      ${windows[0].is_cut && html`<span>Earlier output is not shown.</span><button onClick=${showEarlier}>Show earlier</button>`}
      <${Elsewhere} files=${files} />
      <a class="next" href="/api/v1${path}/text?attempt=${attempt}" download>Download all</a>
    </div>
    <pre class="log" role="log" aria-label="Output" aria-live="off" tabindex="0" ref=${box} onScroll=${follow}>${partsOf(windows).map(
      ({ stream, text }) => html`<span class=${stream}>${settled(text)}</span>`,
    )}</pre>
  `;
}
