// One resource over time, stacked by user.
import { useEffect, useRef, useState } from "./vendor/hooks.js";
import { colour, useFrame } from "./drawing.js";
import { moment, sum } from "./format.js";
import { html } from "./parts.js";

const HEIGHT = 170;
const stepsOf = (base, factors) => Array.from({ length: 60 }, (_, power) => factors.map((f) => f * base ** power)).flat();

export function Chart({ title, starts, series, capacity, show, binary }) {
  const { frame, width, dark } = useFrame();
  const [plot, top, [index, point]] = [useRef(), useRef(), useState(null)];
  // The highest is drawn first, and each lower one over it.
  const stacked = series.map((_, count) => starts.map((_, at) => sum(series.slice(0, count + 1).map((s) => s.values[at]))));
  const data = [starts, ...stacked.reverse()];
  top.current = capacity;

  useEffect(() => {
    if (!width) return;
    const axis = { stroke: colour("faint"), font: `11px ${colour("font")}`, ticks: { show: false } };
    const clock = (_, ticks, __, ___, step) =>
      ticks.map((at) =>
        new Date(at * 1000).toLocaleString([], step < 86400 ? { timeStyle: "short", hourCycle: "h23" } : { month: "short", day: "numeric" }),
      );
    const options = {
      width,
      height: HEIGHT,
      padding: [8, 8, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false } },
      hooks: { setCursor: [(self) => point(self.cursor.idx)] },
      scales: { y: { range: (_, __, most) => [0, Math.max(most ?? 0, top.current) || 1] } },
      axes: [
        { ...axis, size: 24, space: 70, grid: { show: false }, values: clock },
        {
          ...axis,
          size: 44,
          incrs: binary ? stepsOf(2, [1]) : stepsOf(10, [1, 2, 5]),
          grid: { stroke: colour("line"), width: 1 },
          values: (_, ticks) => ticks.map((tick) => show(tick)),
        },
      ],
      series: [{}, ...series.map(({ tone }) => ({ fill: colour(tone), width: 0, points: { show: false } })).reverse()],
    };
    plot.current = new uPlot(options, data, frame.current);
    return () => plot.current.destroy();
  }, [width, dark, series.map(({ tone }) => tone).join()]);
  useEffect(() => plot.current?.setData(data));

  const pointed = index === null || index === undefined ? [] : series.filter(({ values }) => values[index]);
  return html`
    <div class="chart">
      <div ref=${frame} role="img" aria-label="${title} over time, by user" style=${{ height: `${HEIGHT}px` }} />
      ${pointed.length > 0 &&
      html`<div class="tip ${index > starts.length / 2 ? "left" : ""}">
        <span class="faint">${moment(starts[index])}</span>
        ${pointed.map(({ name, tone, values }) => html`<span><i class="key ${tone}" />${name} <b>${show(values[index])}</b></span>`)}
      </div>`}
    </div>
  `;
}
