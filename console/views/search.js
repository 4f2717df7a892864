/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { remember } from "../address.js";
import { call } from "../api.js";
import { card, dated, empty, exact, form, gaps, h, problem, run, show } from "../dom.js";
import { eventTable } from "../events.js";

const [USUAL_LIMIT, MOST_ROWS] = [50, 1600];
const PERIODS = [
  ["", "All that is kept"],
  ["10", "10 minutes"],
  ["60", "An hour"],
  ["1440", "A day"],
  ["10080", "A week"],
  ["live", "Live, from now on"],
];

/** @type {View} */
export function search({ namespace, params, pulse }) {
  /** @type {(name: string, placeholder: string) => HTMLInputElement} */
  const input = (name, placeholder) =>
    h("input", { id: name, placeholder, value: params.get(name) ?? "", spellcheck: "false" });
  /** @type {(name: string, options: string[][]) => HTMLSelectElement} */
  const select = (name, options) =>
    h(
      "select",
      { id: name, onchange: () => start() },
      ...options.map(([value, title]) =>
        h("option", { value, selected: value === params.get(name) }, title),
      ),
    );
  const channels = /** @type {Json[]} */ (pulse.graph.nodes).filter(
    (node) => node.stores || (node.isSource && node.status),
  );
  const fields = {
    text: input("text", "An order number, a name, anything"),
    cesql: input("cesql", "subject = '4711'"),
    data: input("data", "data.total > 100"),
    in: select("in", [
      ["", "Every channel"],
      ...channels.map(({ resource }) => [resource, resource]),
    ]),
    period: select("period", PERIODS),
  };
  const results = h("div", { class: "stack" });
  /** @type {Json | undefined} */
  let following;
  let isAsking = false;

  /** @type {(request: Json, answer: {items: Json[], result: Json}) => import("../dom.js").Child[]} */
  function found(request, { items, result }) {
    const more =
      result.more &&
      (request.limit < MOST_ROWS && !following
        ? h("button", { onclick: () => start(2 * request.limit) }, "Show older ones")
        : h("p", { class: "dim" }, "There are older ones; narrow the search."));
    const unjudged =
      result.unjudged > 0 &&
      h(
        "p",
        { class: "warn" },
        `The data filter took too long for ${exact(result.unjudged)} event(s).`,
      );
    const nothing = following
      ? empty("Waiting for events")
      : empty(
          "Nothing matches",
          `${exact(result.searched)} retained event(s) and the dead letters were searched.`,
        );
    return [
      ...gaps(result.unknown),
      unjudged,
      items.length
        ? card(`${exact(items.length)} event(s), newest first`, eventTable(items), more)
        : nothing,
      !following && dated(),
    ];
  }

  function start(limit = USUAL_LIMIT) {
    const values = Object.fromEntries(
      Object.entries(fields).map(([name, field]) => [name, field.value.trim() || undefined]),
    );
    remember(values);
    const isLive = values.period === "live";
    // The server's clock is the one that dates the events.
    const now = Date.parse(pulse.graph.activity.now);
    const request = {
      namespace,
      channel: values.in,
      select: { text: values.text, cesql: values.cesql, dataFilter: values.data },
      since: values.period && new Date(now - (isLive ? 0 : Number(values.period) * 60_000)),
      onlyRetained: isLive,
      limit,
    };
    following = isLive ? request : undefined;
    run(results, async (onProgress) => found(request, await call("search", request, onProgress)));
  }

  async function refresh() {
    const request = following;
    if (!request || isAsking) return;
    isAsking = true;
    const content = await call("search", request).then(
      (answer) => found(request, answer),
      (error) => [problem(error.message)],
    );
    if (request === following) show(results, ...content);
    isAsking = false;
  }

  start();
  const controls = [
    h("label", { class: "wide" }, "Text", fields.text),
    h("label", {}, "Attributes, in CESQL", fields.cesql),
    h("label", {}, "Data, in CEL", fields.data),
    h("label", {}, "In", fields.in),
    h("label", {}, "Within", fields.period),
    h("button", { class: "primary" }, "Search"),
  ];
  return {
    content: [
      h("h1", {}, "Search"),
      form(() => start(), { class: "card row" }, ...controls),
      results,
    ],
    refresh,
  };
}
