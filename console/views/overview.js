/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { remember } from "../address.js";
import { call } from "../api.js";
import { activityCharts } from "../chart.js";
import {
  age,
  badge,
  card,
  code,
  dated,
  empty,
  exact,
  gaps,
  h,
  link,
  number,
  run,
  show,
  table,
} from "../dom.js";
import { latestEvents } from "../events.js";
import { withWholeFlows } from "../flows.js";
import { graph } from "../graph.js";
import { health, needsAttention, worstFirst } from "../health.js";
import { jobsCard } from "../jobs.js";

const MOST_NODES = 12;
const MOST_TROUBLES = 20;
const MOST_ROWS = 100;

/** @type {(title: string, value: string, note: string, tone?: string | false) => HTMLElement} */
const tile = (title, value, note, tone) =>
  h(
    "div",
    { class: "card" },
    h("span", { class: "dim" }, title),
    h("strong", { class: tone }, value),
    h("span", { class: "dim" }, note),
  );

/** @type {(shown: number, all: number) => HTMLElement | false} */
const rest = (shown, all) =>
  shown < all &&
  h("p", { class: "dim" }, `${exact(all - shown)} more are not shown; find them by name.`);

/** @type {(rows: Json[]) => HTMLElement} */
export const subscriberTable = (rows) =>
  table(
    ["Subscriber", "Backlog", "Oldest", "In flight", "Retrying", "Dead", "Note"],
    rows.map((row) => [
      row.exists ? link(row.subscriber, "resource", row.subscriber) : `${row.subscriber} (deleted)`,
      (row.estimated ? "~" : "") + exact(row.backlog),
      age(row.oldest),
      exact(row.inFlight),
      exact(row.retrying),
      row.dead ? link(exact(row.dead), "dead-letters", row.subscriber) : "0",
      h(
        "span",
        { class: row.failing ? "bad" : "dim" },
        [...row.controls, row.error].filter(Boolean).join("; "),
      ),
    ]),
    rows.map((row) => row.subscriber),
  );

/** @type {(nodes: Json[]) => HTMLElement | false} */
function troubles(nodes) {
  const shown = nodes.slice(0, MOST_TROUBLES);
  const rows = shown.map((node) => {
    const { tone, words, cause } = health(node);
    const dead =
      node.status?.dead > 0 &&
      link(`${exact(node.status.dead)} dead letter(s)`, "dead-letters", node.resource);
    return [link(node.resource, "resource", node.resource), badge(words, tone), cause, dead];
  });
  return (
    rows.length > 0 &&
    card(
      "Needs attention",
      table(
        ["Resource", "State", "Cause", "Queue"],
        rows,
        shown.map(({ id }) => id),
      ),
      rest(shown.length, nodes.length),
    )
  );
}

async function examine() {
  const { items: findings, result } = await call("doctor", {});
  const items = [...findings, ...result.warnings];
  const rows = items.map(({ namespace, resource, plane, cause, next }) => [
    resource,
    namespace,
    badge(`${plane} plane`, "warn"),
    cause,
    next,
  ]);
  const verdict = items.length
    ? table(["Resource", "Namespace", "Plane", "Cause", "Next step"], rows)
    : empty("Nothing is wrong");
  return [card("Doctor", verdict, dated())];
}

/**
 * Returns the first of the ranked nodes, each with the channel that it reads and what it sends to.
 * @param {Json[]} ranked
 * @param {Json} all
 */
function neighbourhood(ranked, { nodes, edges }) {
  const chosen = new Set(ranked.slice(0, MOST_NODES).map(({ id }) => id));
  const shown = new Set(chosen);
  for (const { from, to, role } of /** @type {Json[]} */ (edges)) {
    if (chosen.has(role === "feed" ? to : from)) shown.add(from).add(to);
  }
  return worstFirst(/** @type {Json[]} */ (nodes).filter(({ id }) => shown.has(id)));
}

/** @type {View} */
export function overview({ namespace, params, pulse }) {
  const [tiles, findings, trouble, picture, charts, events, rows] = [
    "tiles",
    "stack",
    "stack",
    "",
    "columns",
    "stack",
    "stack",
  ].map((name) => h("div", { class: name }));
  /** @type {HTMLInputElement} */
  const search = h("input", {
    type: "search",
    placeholder: "Find by name",
    "aria-label": "Find by name",
    value: params.get("find") ?? "",
    oninput: () => (remember({ find: search.value }), refresh()),
  });
  const refreshEvents = latestEvents(events, namespace);

  function refresh() {
    const { nodes, subscribers, unknown, jobs, activity } = pulse.graph;
    const { backlog, dead } = pulse.latest ?? { backlog: 0, dead: 0 };
    const ranked = worstFirst(nodes);
    const failing = ranked.filter((node) => health(node).tone === "bad").length;
    const sign = unknown.length
      ? "≥ "
      : subscribers.some((/** @type {Json} */ row) => row.estimated)
        ? "~"
        : "";
    const partly = unknown.length ? "some channels are unknown" : "";
    const since = `since ${new Date(activity.since).toLocaleString()}`;
    show(
      tiles,
      tile("Stored", exact(pulse.stored.total), `${number(pulse.stored.rate)}/s; ${since}`),
      tile("Delivered", exact(pulse.delivered.total), `${number(pulse.delivered.rate)}/s`),
      tile("Backlog", sign + exact(backlog), partly),
      tile("Dead letters", (unknown.length ? sign : "") + exact(dead), partly, dead > 0 && "warn"),
      tile("Failing", exact(failing), "", failing > 0 && "bad"),
    );

    const wanted = search.value.trim().toLowerCase();
    const isFound = (/** @type {Json} */ node) =>
      [node.resource ?? node.name, ...(node.parts ?? [])].some((name) =>
        name.toLowerCase().includes(wanted),
      );
    const found = ranked.filter(isFound);
    const running = jobs.filter((/** @type {Json} */ job) => job.state === "running");
    show(trouble, ...gaps(unknown), troubles(found.filter(needsAttention)), jobsCard(running));

    const whole = withWholeFlows(pulse.graph);
    const shown = neighbourhood(worstFirst(whole.nodes).filter(isFound), whole);
    const nothing = wanted
      ? empty("No name has that")
      : empty(
          "Nothing is declared here",
          "Add a Broker and a Trigger with ",
          code("leat apply -f FILE"),
          ".",
        );
    show(
      picture,
      shown.length ? graph(shown, whole.edges, pulse) : nothing,
      shown.length > 0 && rest(shown.length, whole.nodes.length),
    );
    show(charts, ...activityCharts(activity));

    const rank = new Map(ranked.map((node, place) => [node.resource, place]));
    const listed = /** @type {Json[]} */ (subscribers)
      .filter((row) => row.subscriber.includes(wanted))
      .sort((one, other) => (rank.get(one.subscriber) ?? -1) - (rank.get(other.subscriber) ?? -1));
    show(
      rows,
      listed.length > 0 &&
        card(
          "Subscribers",
          subscriberTable(listed.slice(0, MOST_ROWS)),
          rest(MOST_ROWS, listed.length),
        ),
    );
    refreshEvents(pulse.stored.total);
  }

  const doctor = h(
    "button",
    { id: "doctor", onclick: () => run(findings, examine) },
    "Run the doctor",
  );
  const flow = h("section", { class: "card" }, h("h2", {}, "Flow"), picture);
  const heading = h("div", { class: "row" }, h("h1", {}, "Overview"), search, doctor);
  return { content: [heading, findings, tiles, trouble, flow, charts, events, rows], refresh };
}
