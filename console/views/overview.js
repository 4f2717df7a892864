/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { call } from "../api.js";
import { chart } from "../chart.js";
import { age, badge, card, code, empty, h, link, number, run, show, table } from "../dom.js";
import { graph } from "../graph.js";

const MOST_NODES = 80;
const MOST_ROWS = 100;

/** @type {(title: string, value: number, tone?: string) => HTMLElement} */
const tile = (title, value, tone) =>
  h(
    "div",
    { class: "card" },
    h("span", { class: "dim" }, title),
    h("strong", { class: value > 0 && tone }, number(value)),
  );

/** @type {(rows: Json[]) => HTMLElement} */
function subscribers(rows) {
  const worstFirst = rows.toSorted(
    (one, other) => other.dead + other.backlog - one.dead - one.backlog,
  );
  return table(
    ["Subscriber", "Backlog", "Oldest", "In flight", "Retrying", "Dead", "Note"],
    worstFirst
      .slice(0, MOST_ROWS)
      .map((row) => [
        row.subscriber,
        (row.estimated ? "~" : "") + number(row.backlog),
        age(row.oldest),
        number(row.inFlight),
        number(row.retrying),
        row.dead ? link(number(row.dead), "dead-letters", row.subscriber) : "0",
        h(
          "span",
          { class: row.error ? "bad" : "dim" },
          [...(row.controls ?? []), row.error].filter(Boolean).join("; "),
        ),
      ]),
  );
}

/** @type {(namespace: string) => Promise<HTMLElement[]>} */
async function examine(namespace) {
  const { items: findings, result } = await call("doctor", { namespace });
  const items = [...findings, ...result.warnings];
  const rows = items.map(({ resource, plane, cause, next }) => [
    resource,
    badge(`${plane} plane`, "warn"),
    cause,
    next,
  ]);
  return [
    card(
      "Doctor",
      items.length
        ? table(["Resource", "Plane", "Cause", "Next step"], rows)
        : empty("Nothing is wrong"),
    ),
  ];
}

/** @type {View} */
export function overview({ namespace, pulse }) {
  const [tiles, findings, picture, charts, rows] = ["tiles", "stack", "", "columns", "stack"].map(
    (name) => h("div", { class: name }),
  );
  const search = h("input", {
    type: "search",
    placeholder: "Find by name",
    "aria-label": "Find by name",
    oninput: refresh,
  });

  function refresh() {
    const { nodes, edges, subscribers: all } = /** @type {Record<string, Json[]>} */ (pulse.graph);
    const { stored, delivered, backlog, dead } = pulse.history.at(-1) ?? {
      stored: 0,
      delivered: 0,
      backlog: 0,
      dead: 0,
    };
    const failing = nodes.filter((node) => node.ready === false || node.status?.error).length;
    show(
      tiles,
      tile("Stored a second", stored),
      tile("Delivered a second", delivered),
      tile("Backlog", backlog),
      tile("Dead letters", dead, "warn"),
      tile("Failing", failing, "bad"),
    );

    const found = new Set(
      nodes
        .filter((node) => node.name.includes(search.value))
        .slice(0, MOST_NODES)
        .map((node) => node.id),
    );
    const near = new Set(
      edges
        .filter(({ from, to }) => found.has(from) || found.has(to))
        .flatMap(({ from, to }) => [from, to]),
    );
    const shown = [
      ...nodes.filter(({ id }) => found.has(id)),
      ...nodes.filter(({ id }) => near.has(id) && !found.has(id)),
    ].slice(0, 2 * MOST_NODES);
    const nothing = search.value
      ? empty("No name has that")
      : empty(
          "Nothing is declared here",
          "Add a Broker and a Trigger with ",
          code("leat apply -f FILE"),
          ".",
        );
    const rest =
      shown.length > 0 &&
      shown.length < nodes.length &&
      h("p", { class: "dim" }, `${shown.length} of ${nodes.length} are shown.`);
    show(picture, shown.length ? graph(shown, pulse) : nothing, rest);

    show(
      charts,
      chart("Events a second", pulse.history, [
        ["stored", "accent"],
        ["delivered", "good"],
        ["failed", "bad"],
      ]),
      chart("Events that wait", pulse.history, [
        ["backlog", "accent"],
        ["dead", "warn"],
      ]),
    );
    show(
      rows,
      all.length > 0 &&
        card(
          "Subscribers",
          subscribers(all.filter((row) => row.subscriber.includes(search.value))),
        ),
    );
  }

  const doctor = h(
    "button",
    { id: "doctor", onclick: () => run(findings, () => examine(namespace)) },
    "Run the doctor",
  );
  const flow = h(
    "section",
    { class: "card" },
    h("div", { class: "row" }, h("h2", {}, "Flow"), search),
    picture,
  );
  return {
    content: [
      h("div", { class: "row" }, h("h1", {}, "Overview"), doctor),
      findings,
      tiles,
      flow,
      charts,
      rows,
    ],
    refresh,
  };
}
