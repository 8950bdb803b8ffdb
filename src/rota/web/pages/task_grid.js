// Every task's state on one canvas. A cell holds as many tasks as it must, and opens to show them.
import { useEffect, useRef, useState } from "../vendor/hooks.js";
import { useLive } from "../api.js";
import { colour, useFrame } from "../drawing.js";
import * as format from "../format.js";
import { Card, TASK_STATES, describe, html } from "../parts.js";
import { here } from "../state.js";

const ROWS = 12;
const SIDE = 16;
const LEAST_PIXELS = 3; // so that one failure among thousands shows

const cellOf = ([first, last, waiting, running, succeeded, failed, cancelled]) => ({ first, last, waiting, running, succeeded, failed, cancelled });

function draw(canvas, cells, columns, pointed) {
  const [context, inner] = [canvas.getContext("2d"), SIDE - 2];
  const colours = Object.fromEntries([...TASK_STATES, "text"].map((name) => [name, colour(name)]));
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, canvas.width, canvas.height);
  cells.forEach((cell, index) => {
    const [x, y] = [(index % columns) * SIDE + 1, Math.floor(index / columns) * SIDE + 1];
    const present = TASK_STATES.filter((state) => cell[state]);
    const least = Math.min(LEAST_PIXELS, inner / present.length);
    const scale = (inner - least * present.length) / format.sum(present.map((state) => cell[state]));
    let bottom = y + inner;
    for (const state of present) {
      const height = least + cell[state] * scale;
      context.fillStyle = colours[state];
      context.fillRect(x, (bottom -= height), inner, height);
    }
    if (index === pointed) {
      Object.assign(context, { strokeStyle: colours.text, lineWidth: 2 });
      context.strokeRect(x, y, inner, inner);
    }
  });
}

export function TaskGrid({ job, query: { first, stop }, pace }) {
  const { frame, width, dark } = useFrame();
  const [canvas, [pointed, point], columns] = [useRef(), useState(null), Math.floor(width / SIDE)];
  const { data } = useLive(columns && `/jobs/${job.id}/picture`, { first, stop, cells: columns * ROWS }, pace);
  const [cells, each] = [data?.cells.map(cellOf) ?? [], data?.tasks_in_a_cell ?? 1];
  const height = Math.ceil(cells.length / (columns || 1)) * SIDE;
  useEffect(() => draw(canvas.current, cells, columns, pointed), [data, columns, dark, pointed]);

  function open(index) {
    if (!cells[index]) return;
    const start = data.first + index * each;
    location.hash = here(each > 1 ? { first: start, stop: start + each } : { task: cells[index].first, attempt: null });
  }
  function press(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (move) point(Math.min(Math.max((pointed ?? 0) + move, 0), cells.length - 1));
    else if (event.key === "Enter") open(pointed ?? 0);
    else return;
    event.preventDefault();
  }
  const under = ({ offsetX, offsetY }) => Math.floor(offsetY / SIDE) * columns + Math.floor(offsetX / SIDE);
  const cell = cells[pointed];
  const caption = cell
    ? `${cell.last > cell.first ? `Tasks ${cell.first}–${cell.last}` : `Task ${cell.first}`}: ${describe(cell)}`
    : each > 1
      ? `Each square is ${format.number(each)} tasks. Choose one to look inside.`
      : "Each square is a task. Choose one to read its output.";
  const legend = TASK_STATES.map((state) => html`<span><i class="key ${state}" />${format.number(job.tasks[state])} ${state}</span>`);
  return html`
    <${Card} title="Tasks" aside=${html`<div class="legend">${legend}</div>`}>
      <div class="inset" ref=${frame}>
        <canvas
          ref=${canvas}
          width=${columns * SIDE * devicePixelRatio}
          height=${height * devicePixelRatio}
          style=${{ width: `${columns * SIDE}px`, height: `${height}px` }}
          tabindex="0"
          role="application"
          aria-label="Picture of the tasks. Arrow keys move, and Enter opens."
          onKeyDown=${press}
          onFocus=${() => point(pointed ?? 0)}
          onBlur=${() => point(null)}
          onMouseMove=${(event) => point(under(event))}
          onMouseLeave=${() => point(null)}
          onClick=${(event) => open(under(event))}
        />
        <p class="caption">
          ${first && html`<a href=${here({ first: null, stop: null })}>← All tasks</a>`} <span aria-live="polite">${caption}</span>
        </p>
      </div>
    <//>
  `;
}
