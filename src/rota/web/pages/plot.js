// One score against one parameter, with a dot for each task.
import { useMemo } from "../vendor/hooks.js";
import { useFrame } from "../drawing.js";
import * as format from "../format.js";
import { Card, html } from "../parts.js";
import { compare, numberIn } from "../rows.js";
import { here } from "../state.js";

const HEIGHT = 240;
const MARGIN = { left: 64, right: 24, top: 12, bottom: 28 };
const TICK_PIXELS = 80;

// `at` gives a value's place, from 0 to 1.
function namedScale(values, mostTicks) {
  const names = [...new Set(values)].sort(compare);
  const places = new Map(names.map((name, index) => [name, (index + 0.5) / names.length]));
  const every = Math.ceil(names.length / mostTicks);
  return { at: (value) => places.get(value), ticks: names.filter((_, index) => index % every === 0) };
}

// Values that span powers of ten, as learning rates do, get a logarithmic one.
function numberScale(values, mostTicks) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const isLog = least > 0 && most / least >= 100 && values.toSorted((a, b) => a - b)[values.length >> 1] <= most / 5;
  const [forth, back] = isLog ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  const length = forth(most) - forth(least);
  if (!length) return { at: () => 0.5, ticks: [least] };
  const decade = 10 ** Math.floor(Math.log10(length / mostTicks));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * decade >= length / mostTicks) * decade, isLog ? 1 : 0);
  const first = Math.ceil(forth(least) / step - 1e-9);
  const ticks = Array.from({ length: Math.floor(forth(most) / step + 1e-9) - first + 1 }, (_, index) => back((first + index) * step));
  return { at: (value) => 0.03 + (0.94 * (forth(value) - forth(least))) / length, ticks };
}

function Dots({ points, isNamed, width, label }) {
  const wide = width - MARGIN.left - MARGIN.right;
  const high = HEIGHT - MARGIN.top - MARGIN.bottom;
  const across = (isNamed ? namedScale : numberScale)(points.map(({ x }) => x), Math.max(wide / TICK_PIXELS, 2));
  const up = numberScale(points.map(({ y }) => y), 5);
  const left = (x) => MARGIN.left + across.at(x) * wide;
  const top = (y) => MARGIN.top + (1 - up.at(y)) * high;
  return html`
    <svg class="plot" width=${width} height=${HEIGHT} role="img" aria-label=${label}>
      ${up.ticks.map(
        (y) => html`
          <line x1=${MARGIN.left} x2=${width - MARGIN.right} y1=${top(y)} y2=${top(y)} />
          <text x=${MARGIN.left - 8} y=${top(y) + 4} text-anchor="end">${format.score(y)}</text>
        `,
      )}
      ${across.ticks.map((x) => html`<text x=${left(x)} y=${HEIGHT - 8} text-anchor="middle">${format.score(x).slice(-14)}</text>`)}
      ${points.map(
        ({ task, state, x, y }) => html`
          <circle class=${state} cx=${left(x)} cy=${top(y)} r=${points.length > 500 ? 2 : 4} onClick=${() => (location.hash = here({ task, attempt: null }))}>
            <title>Task ${task}: ${format.score(y)} at ${format.score(x)}</title>
          </circle>
        `,
      )}
    </svg>
  `;
}

const Select = ({ label, name, among, current }) => html`
  <select aria-label=${label} value=${current.name} onChange=${(event) => (location.hash = here({ [name]: event.target.value }))}>
    ${among.map((column) => html`<option value=${column.name}>${format.plain(column.name)}</option>`)}
  </select>
`;

export function Plot({ columns, rows, query }) {
  const { frame, width } = useFrame();
  const given = columns.filter(({ source }) => source === "parameters");
  const parameters = [...given, columns[0]];
  const scores = columns.slice(1).filter(({ source, is_number }) => source !== "parameters" && is_number);
  const varies = (column) => rows.some((cells) => cells[columns.indexOf(column)] !== rows[0][columns.indexOf(column)]);
  const across = parameters.find(({ name }) => name === query.x) ?? given.find(varies) ?? columns[0];
  const up = scores.find(({ name }) => name === query.y) ?? scores[0];
  const drawn = useMemo(() => {
    const [xAt, yAt] = [across, up].map((column) => columns.indexOf(column));
    const xOf = (value) => (across.is_number ? numberIn(value) : String(value ?? ""));
    const points = rows
      .map((cells) => ({ task: cells[0], state: cells[1], x: xOf(cells[xAt]), y: numberIn(cells[yAt]) }))
      .filter(({ x, y }) => Number.isFinite(y) && (!across.is_number || Number.isFinite(x)));
    if (!points.length) return html`<p class="faint">No task has a value of ${format.plain(up.name)}.</p>`;
    return width > 0 && html`<${Dots} points=${points} isNamed=${!across.is_number} width=${width} label="${up.name} against ${across.name}" />`;
  }, [rows, across, up, width]);
  const aside = html`
    <${Select} label="Score" name="y" among=${scores} current=${up} /> against
    <${Select} label="Parameter" name="x" among=${parameters} current=${across} />
  `;
  return html`<${Card} title="Plot" aside=${aside}><div class="inset" ref=${frame}>${drawn}</div><//>`;
}
