/** @import {Json} from "./api.js" */

import { card, h, number, svg } from "./dom.js";

/** @typedef {{at: number} & Record<string, number>} Point */

const [WIDTH, HEIGHT, LEFT, MARGIN] = [620, 130, 44, 10];
const MINUTE_MS = 60_000;
const HOUR_MS = 60 * MINUTE_MS;

/** @type {(known: number) => number} */
const spanFor = (known) =>
  [2, 10, 30].map((minutes) => minutes * MINUTE_MS).find((span) => span >= known) ?? HOUR_MS;

/**
 * Draws what the server has counted. It keeps no sample of an interval in which nothing happened or waited.
 * @param {Json} activity
 */
export function activityCharts({ since, now, seconds, samples }) {
  const [start, end] = [Date.parse(since), Date.parse(now)];
  const span = spanFor(end - start);
  const step = seconds * 1000 * (span > 10 * MINUTE_MS ? 6 : 1);
  // The steps end with a sample, so that each holds the same number of them.
  const last = samples.length ? Date.parse(samples.at(-1).at) : start;
  const newest = last + Math.floor((end - last) / (seconds * 1000)) * seconds * 1000;
  /** @type {Point[]} */
  const points = [];
  for (let at = newest; at >= Math.max(start, end - span) - 1000; at -= step)
    points.push({ at, stored: 0, delivered: 0, failed: 0, givenUp: 0, backlog: 0, dead: 0 });
  for (const sample of samples) {
    const point = points[Math.floor((newest - Date.parse(sample.at) + seconds * 500) / step)];
    if (!point) continue;
    for (const field of ["stored", "delivered", "failed", "givenUp"])
      point[field] += sample[field] / (step / 1000);
    for (const field of ["backlog", "dead"]) point[field] = Math.max(point[field], sample[field]);
    point.unknown ||= Number(sample.isPartial);
  }
  points.reverse();
  // No line is drawn where some channel could not be counted, or before the first count.
  /** @type {Point[][]} */
  const counted = [[]];
  for (const point of points) {
    if (point.unknown || point.at < start + seconds * 500) counted.push([]);
    else counted.at(-1)?.push(point);
  }
  return [
    chart(
      "Events a second",
      [points],
      [end, span],
      [
        ["stored", "stored", "accent"],
        ["delivered", "delivered", "good"],
        ["failed", "failed attempts", "bad"],
        ["givenUp", "given up", "warn"],
      ],
    ),
    chart(
      `Events that wait, counted every ${seconds} s`,
      counted,
      [end, span],
      [
        ["backlog", "backlog", "accent"],
        ["dead", "dead letters", "warn"],
      ],
    ),
  ];
}

/**
 * @param {string} title
 * @param {Point[][]} stretches
 * @param {[end: number, span: number]} period
 * @param {[field: string, label: string, tone: string][]} series
 */
function chart(title, stretches, [end, span], series) {
  const points = stretches.flat();
  const highest = Math.max(1, ...points.flatMap((point) => series.map(([field]) => point[field])));
  const step = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / step) * step;
  const x = (/** @type {number} */ at) =>
    Math.max(LEFT, WIDTH - ((end - at) / span) * (WIDTH - LEFT));
  const y = (/** @type {number} */ value) => MARGIN + (1 - value / top) * (HEIGHT - 3 * MARGIN);
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg(
      "text",
      { class: "dim", x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" },
      number(value),
    ),
  ]);
  const lines = series.flatMap(([field, , tone]) =>
    stretches.map((stretch) =>
      svg("polyline", {
        class: tone,
        points: stretch.map((point) => `${x(point.at)},${y(point[field])}`).join(" "),
      }),
    ),
  );
  const clock = (/** @type {number} */ at) => new Date(at).toLocaleTimeString();
  return card(
    title,
    svg(
      "svg",
      { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      ...grid,
      ...lines.reverse(),
      svg("text", { class: "dim", x: LEFT, y: HEIGHT - 2 }, clock(end - span)),
      svg("text", { class: "dim", x: WIDTH, y: HEIGHT - 2, "text-anchor": "end" }, clock(end)),
    ),
    h(
      "div",
      { class: "row" },
      ...series.map(([field, label, tone]) =>
        h(
          "span",
          { class: tone },
          `● ${label} ${points.length ? number(points[points.length - 1][field]) : "–"}`,
        ),
      ),
    ),
  );
}
