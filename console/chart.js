/** @import {Json} from "./api.js" */
/** @import {Sample} from "./pulse.js" */
import { card, h, number, svg } from "./dom.js";
import { HOUR_MS } from "./pulse.js";

/** @typedef {{at: number} & Record<string, number>} Point */

const [WIDTH, HEIGHT, LEFT, MARGIN] = [620, 130, 44, 10];
const MINUTE_MS = 60_000;
/** No line is drawn across a longer time without an answer from the server. */
const GAP_MS = 6000;

/** @type {(known: number) => number} */
const spanFor = (known) =>
  [2, 10, 30].map((minutes) => minutes * MINUTE_MS).find((span) => span >= known) ?? HOUR_MS;

/**
 * Draws what the server has counted. It keeps no sample of an interval in which nothing happened.
 * @param {Json} activity
 */
export function activityChart({ since, now, seconds, samples }) {
  const [start, end] = [Date.parse(since), Date.parse(now)];
  const span = spanFor(end - start);
  const step = seconds * 1000 * (span > 10 * MINUTE_MS ? 6 : 1);
  // The steps end with a sample, so that each holds the same number of them.
  const last = samples.length ? Date.parse(samples.at(-1).at) : start;
  const newest = last + Math.floor((end - last) / (seconds * 1000)) * seconds * 1000;
  /** @type {Point[]} */
  const points = [];
  for (let at = newest; at >= Math.max(start, end - span) - 1000; at -= step)
    points.push({ at, stored: 0, delivered: 0, failed: 0, givenUp: 0 });
  for (const sample of samples) {
    const place = Math.floor((newest - Date.parse(sample.at) + seconds * 500) / step);
    for (const field of points[place] ? ["stored", "delivered", "failed", "givenUp"] : [])
      points[place][field] += sample[field] / (step / 1000);
  }
  return chart(
    "Events a second",
    [points.reverse()],
    [end, span],
    [
      ["stored", "stored", "accent"],
      ["delivered", "delivered", "good"],
      ["failed", "failed attempts", "bad"],
      ["givenUp", "given up", "warn"],
    ],
  );
}

/** @param {Sample[]} history */
export function backlogChart(history) {
  /** @type {Point[][]} */
  const stretches = [];
  history.forEach((sample, place) => {
    if (!place || sample.at - history[place - 1].at > GAP_MS) stretches.push([]);
    stretches.at(-1)?.push(sample);
  });
  const [start, end] = [history[0]?.at ?? 0, history.at(-1)?.at ?? 0];
  return chart(
    "Events that wait, since this page was opened",
    stretches,
    [end, spanFor(end - start)],
    [
      ["backlog", "backlog", "accent"],
      ["dead", "dead letters", "warn"],
    ],
  );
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
        h("span", { class: tone }, `● ${label} ${number(points.at(-1)?.[field] ?? 0)}`),
      ),
    ),
  );
}
