/** @import {Sample} from "./pulse.js" */
import { card, h, number, svg } from "./dom.js";
import { HISTORY_MS } from "./pulse.js";

const [WIDTH, HEIGHT, LEFT, MARGIN] = [620, 130, 44, 10];

/**
 * @param {string} title
 * @param {Sample[]} history
 * @param {[field: keyof Sample, tone: string][]} series
 */
export function chart(title, history, series) {
  const highest = Math.max(
    1,
    ...history.flatMap((sample) => series.map(([field]) => sample[field])),
  );
  const step = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / step) * step;
  const now = history.at(-1)?.at ?? 0;
  const x = (/** @type {number} */ at) => WIDTH - ((now - at) / HISTORY_MS) * (WIDTH - LEFT);
  const y = (/** @type {number} */ value) => MARGIN + (1 - value / top) * (HEIGHT - 3 * MARGIN);
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg(
      "text",
      { class: "dim", x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" },
      number(value),
    ),
  ]);
  const lines = series.map(([field, tone]) =>
    svg("polyline", {
      class: tone,
      points: history.map((sample) => `${x(sample.at)},${y(sample[field])}`).join(" "),
    }),
  );
  return card(
    title,
    svg(
      "svg",
      { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      ...grid,
      ...lines.reverse(),
      svg("text", { class: "dim", x: LEFT, y: HEIGHT - 2 }, "2 minutes ago"),
      svg("text", { class: "dim", x: WIDTH, y: HEIGHT - 2, "text-anchor": "end" }, "now"),
    ),
    h(
      "div",
      { class: "row" },
      ...series.map(([field, tone]) =>
        h("span", { class: tone }, `● ${field} ${number(history.at(-1)?.[field] ?? 0)}`),
      ),
    ),
  );
}
