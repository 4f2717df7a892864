/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { call } from "../api.js";
import { badge, card, exact, h, problem, show, table } from "../dom.js";
import { latestEvents } from "../events.js";
import { withWholeFlows } from "../flows.js";
import { health } from "../health.js";
import { jobsCard } from "../jobs.js";
import { historyCard, pauseButton, replayCard, sendCard } from "./actions.js";
import { subscriberTable } from "./overview.js";
import { serviceCard } from "./services.js";

const MOST_ROWS = 100;
/** @type {Record<string, string>} */
const TONES = { True: "good", False: "bad" };

/** @type {View} */
export function resource({ namespace, subject, pulse }) {
  const [heading, figures, declared, events] = ["row", "stack", "columns", "stack"].map((name) =>
    h("div", { class: name }),
  );
  const refreshEvents = latestEvents(events, namespace);
  const notice = h("span", { class: "warn", role: "status" });
  const isIt = (/** @type {Json} */ node) => node.resource === subject;
  const find = () => pulse.graph.nodes.find(isIt) ?? withWholeFlows(pulse.graph).nodes.find(isIt);

  async function refresh() {
    const node = find();
    const { tone, words, cause } = health(node ?? {});
    const own = (/** @type {Json} */ row) =>
      row.subscriber === subject ||
      row.channel === subject ||
      node?.parts?.includes(row.subscriber);
    const rows = /** @type {Json[]} */ (pulse.graph.subscribers)
      .filter(own)
      .sort((one, other) => other.failing - one.failing);
    const title =
      rows.length > MOST_ROWS ? `${MOST_ROWS} of ${exact(rows.length)} subscribers` : "Deliveries";
    show(
      heading,
      h("h1", {}, subject),
      node && badge(words || "ready", tone),
      node?.canPause &&
        pauseButton(namespace, subject, rows.length > 0 && rows.every((row) => row.paused), notice),
    );
    show(
      figures,
      cause && h("p", { class: `card ${tone}` }, cause),
      node?.kind === "Service" && serviceCard(node),
      rows.length > 0 && card(title, subscriberTable(rows.slice(0, MOST_ROWS))),
      jobsCard(pulse.graph.jobs.filter(own)),
    );
    const channel = node?.parts ? subject : (node?.status?.channel ?? (node?.stores && subject));
    if (channel) refreshEvents(pulse.stored.total, channel);
    try {
      const { conditions, yaml } = (await call("resource", { namespace, name: subject })).result;
      const states = /** @type {Json[]} */ (conditions).map(({ type, status, reason, message }) => [
        type,
        badge(status, TONES[status] ?? "dim"),
        message || reason,
      ]);
      show(
        declared,
        card("Conditions", table(["Type", "Status", "Message"], states)),
        card("Manifest", h("pre", { tabindex: 0 }, yaml)),
      );
    } catch (error) {
      show(declared, problem(/** @type {Error} */ (error).message));
    }
  }

  const { status, parts, stores, isSource } = find() ?? {};
  const isSubscriber = status && !parts;
  const actions = [
    isSubscriber && !isSource && historyCard(namespace, subject),
    isSubscriber && replayCard(namespace, subject, () => pulse.graph),
    stores && !parts && sendCard(namespace, subject),
  ];
  return { content: [heading, notice, figures, declared, ...actions, events], refresh };
}
