// Draws who sends to whom, from left to right.

/** @import {Json} from "./api.js" */
/** @import {Pulse} from "./pulse.js" */
import { addressOf } from "./address.js";
import { number, svg } from "./dom.js";
import { health } from "./health.js";

const [WIDTH, HEIGHT, COLUMN, ROW, PADDING] = [196, 56, 256, 68, 18];
/** An edge that closes a loop keeps this far from the boxes. */
const CLEARANCE = 16;
const NAME_LENGTH = 21;
/** A long name loses its middle, since names and addresses tend to differ at their ends. */
const KEPT_START = 8;

/**
 * Each node stands right of all that lead to it, but for the edges that close a loop.
 * @param {Json[]} nodes
 * @param {Json[]} edges
 * @returns {string[][]}
 */
function columns(nodes, edges) {
  const leaving = Map.groupBy(edges, (edge) => edge.from);
  const targets = (/** @type {string} */ id) => (leaving.get(id) ?? []).map((edge) => edge.to);
  /** @type {Map<string, number>} */
  const ranks = new Map();
  /** @type {string[]} */
  const order = [];
  const visit = (/** @type {string} */ id) => {
    if (ranks.has(id)) return;
    ranks.set(id, 0);
    targets(id).reverse().forEach(visit);
    order.unshift(id);
  };
  const isLedTo = new Set(edges.map((edge) => edge.to));
  const roots = nodes.filter(({ id }) => !isLedTo.has(id)).reverse();
  [...roots, ...nodes].forEach(({ id }) => visit(id));
  order.forEach((id, place) => {
    for (const to of targets(id).filter((to) => order.indexOf(to) > place)) {
      ranks.set(to, Math.max(ranks.get(to) ?? 0, (ranks.get(id) ?? 0) + 1));
    }
  });
  return [...Map.groupBy(order, (id) => ranks.get(id) ?? 0)]
    .sort(([one], [other]) => one - other)
    .map(([, ids]) => ids);
}

/** @type {(node: Json, rate: number, x: number, y: number) => SVGElement} */
function box(node, rate, x, y) {
  const { tone, words } = health(node);
  const name = node.name.replace(/^https?:\/\//, "");
  const standing = node.status?.delayed === node.status?.backlog ? "delayed" : "waiting";
  const backlog = node.status?.backlog && `${number(node.status.backlog)} ${standing}`;
  const facts = [
    (node.intake || node.status || node.traffic?.length) && `${number(rate)}/s`,
    backlog,
    words,
  ].filter(Boolean);
  const href = node.resource && addressOf("resource", node.resource);
  return svg(
    href ? "a" : "g",
    {
      class: tone,
      "data-key": node.id,
      transform: `translate(${x} ${y})`,
      href: href || undefined,
    },
    svg(
      "title",
      {},
      [
        `${node.kind} ${node.name}`,
        node.message,
        ...(node.status?.controls ?? []),
        ...(node.policies ?? []).map((/** @type {Json} */ policy) => `EventPolicy ${policy.name}`),
        node.status?.error,
      ]
        .filter(Boolean)
        .join("\n"),
    ),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("circle", { cx: WIDTH - 12, cy: 12, r: 4 }),
    svg("text", { class: "dim", x: 10, y: 16 }, node.kind),
    svg(
      "text",
      { class: "name", x: 10, y: 32 },
      name.length > NAME_LENGTH
        ? `${name.slice(0, KEPT_START)}…${name.slice(KEPT_START + 1 - NAME_LENGTH)}`
        : name,
    ),
    svg("text", { class: "dim", x: 10, y: 48 }, facts.join(" · ")),
  );
}

/**
 * Within a column, the nodes keep their order where they can.
 * @param {Json[]} nodes
 * @param {Json[]} allEdges
 * @param {Pulse} pulse
 */
export function graph(nodes, allEdges, pulse) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const rank = new Map(nodes.map(({ id }, place) => [id, place]));
  const edges = allEdges
    .filter(({ from, to }) => byId.has(from) && byId.has(to))
    .sort((one, other) => Number(rank.get(one.to)) - Number(rank.get(other.to)));
  const all = columns(nodes, edges);
  const rows = Math.max(...all.map((ids) => ids.length));
  const places = new Map(
    all.flatMap((ids, column) =>
      ids.map((id, row) => [
        id,
        [PADDING + column * COLUMN, 1 + (row + (rows - ids.length) / 2) * ROW],
      ]),
    ),
  );
  const curves = edges.map(({ from, to, role }) => {
    const [[fromX, fromY], [toX, toY]] = [from, to].map((id) => places.get(id) ?? [0, 0]);
    const [x1, y1, x2, y2] = [fromX + WIDTH, fromY + HEIGHT / 2, toX - 1, toY + HEIGHT / 2];
    const bend = Math.max(30, (x2 - x1) / 2);
    const isFlowing = role !== "deadLetterSink" && pulse.rate(role === "feed" ? to : from) > 0;
    const d =
      x2 > x1
        ? `M${x1} ${y1}C${x1 + bend} ${y1} ${x2 - bend} ${y2} ${x2} ${y2}`
        : `M${x1} ${y1}h${CLEARANCE}V${rows * ROW - 2}H${x2 - CLEARANCE}V${y2}H${x2}`;
    return svg("path", { d, class: isFlowing ? "flowing" : role, "marker-end": "url(#arrow)" });
  });
  const boxes = [...places].map(([id, [x, y]]) => box(byId.get(id) ?? {}, pulse.rate(id), x, y));
  const [width, height] = [all.length * COLUMN - (COLUMN - WIDTH) + 2 * PADDING, rows * ROW];
  const arrow = {
    id: "arrow",
    markerUnits: "userSpaceOnUse",
    markerWidth: 8,
    markerHeight: 8,
    refX: 8,
    refY: 4,
    orient: "auto",
  };
  const picture = svg(
    "svg",
    {
      class: "graph",
      viewBox: `0 0 ${width} ${height}`,
      role: "group",
      "aria-label": "Who sends to whom",
    },
    svg("marker", arrow, svg("path", { d: "M0 0L8 4L0 8z" })),
    ...curves,
    ...boxes,
  );
  Object.assign(picture.style, { maxWidth: `${width}px`, minWidth: `${width * 0.75}px` });
  return picture;
}
