// A job's attempts over time, with a band for each node.
import { useMemo } from "../vendor/hooks.js";
import { useLive } from "../api.js";
import { useFrame } from "../drawing.js";
import * as format from "../format.js";
import { Card, NodeLink, html } from "../parts.js";
import { here } from "../state.js";

const LABELS = 110; // as wide as the style makes the nodes' names
const toneOf = (cause) => (cause ? ({ success: "succeeded", cancelled: "cancelled" }[cause] ?? "failed") : "running");

// Attempts that overlap on a node get lanes of their own.
function bands(stretches, now) {
  const sorted = stretches.toSorted((a, b) => a.started_at - b.started_at);
  const found = [...Map.groupBy(sorted, (stretch) => stretch.node)].map(([node, own]) => {
    const ends = [];
    const placed = own.map((stretch) => {
      const free = ends.findIndex((end) => end <= stretch.started_at + 0.001);
      const lane = free < 0 ? ends.length : free;
      return { ...stretch, lane, end: (ends[lane] = stretch.ended_at ?? now) };
    });
    return { node, placed, lanes: ends.length };
  });
  return found.sort((a, b) => a.node.localeCompare(b.node, "en", { numeric: true }));
}

function Band({ node, placed, lanes, x, width }) {
  const step = Math.max(Math.min(60 / lanes, 14), 2);
  return html`
    <div class="band">
      <${NodeLink} name=${node} />
      <svg width=${width} height=${lanes * step} role="img" aria-label="${format.counted(placed.length, "attempt")} on ${node}">
        ${placed.map(
          ({ task, tasks, attempt, cause, lane, started_at, end }) => html`
            <rect class=${toneOf(cause)} x=${x(started_at)} y=${lane * step} width=${Math.max(x(end) - x(started_at) - 1, 1.5)}
              height=${step * 0.85} rx="1" onClick=${() => (location.hash = here({ task, attempt }))}>
              <title>Task ${task}${tasks > 1 && ` and ${tasks - 1} more`}: ${cause?.replaceAll("_", " ") ?? "running"}, ${format.duration(end - started_at)}</title>
            </rect>
          `,
        )}
      </svg>
    </div>
  `;
}

export function Timeline({ job, pace }) {
  const { data } = useLive(`/jobs/${job.id}/timeline`, {}, { ...pace, everyMs: 2 * pace.everyMs });
  const { frame, width } = useFrame();
  const stretches = data?.stretches ?? [];
  const start = Math.min(...stretches.map((stretch) => stretch.started_at));
  const length = Math.max(...stretches.map((stretch) => stretch.ended_at ?? data.now)) - start || 1;
  const x = (at) => ((at - start) / length) * (width - LABELS - 2);
  const ticks = width < 600 ? [0, 1] : [0, 0.25, 0.5, 0.75, 1];
  const label = (part) => (length > 86400 ? format.moment : format.clock)(start + part * length);
  const drawn = useMemo(
    () => width > 0 && bands(stretches, data?.now).map((band) => html`<${Band} key=${band.node} ...${band} x=${x} width=${width - LABELS} />`),
    [data, width],
  );
  return html`
    <${Card} title="Attempts by node" aside=${data && !data.complete && html`<span class="faint">the latest</span>`}>
      <div class="inset tall" ref=${frame}>${drawn}</div>
      <div class="inset ticks">${stretches.length > 0 && ticks.map((part) => html`<span>${label(part)}</span>`)}</div>
    <//>
  `;
}
