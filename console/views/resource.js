/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { call, isReadOnly, start } from "../api.js";
import { confirmed } from "../confirm.js";
import { badge, card, exact, form, h, problem, show, table } from "../dom.js";
import { latestEvents } from "../events.js";
import { health } from "../health.js";
import { jobsCard } from "../jobs.js";
import { subscriberTable } from "./overview.js";
import { serviceCard } from "./services.js";

const MOST_ROWS = 100;
/** @type {Record<string, string>} */
const TONES = { True: "good", False: "bad" };

/** @type {(namespace: string, subscriber: string, graph: () => Json) => HTMLElement} */
function replayCard(namespace, subscriber, graph) {
  const minutes = h("input", {
    id: "minutes",
    type: "number",
    min: 1,
    max: 1e6,
    value: 60,
    required: true,
  });
  const missed = h("input", { type: "checkbox" });
  const outcome = h("p", { role: "status" });
  async function replay() {
    const { activity, subscribers } = graph();
    const since = new Date(Date.parse(activity.now) - Number(minutes.value) * 60_000);
    // What waits now is not counted, and would be sent too once it had been delivered.
    const waiting = /** @type {Json[]} */ (subscribers).find(
      (row) => row.subscriber === subscriber,
    )?.oldest;
    const request = {
      namespace,
      subscriber,
      since,
      until: waiting ?? activity.now,
      missed: missed.checked,
    };
    const { selected } = (await call("replay", { ...request, dryRun: true })).result;
    const note = waiting ? " It ends where the backlog begins." : "";
    show(outcome, !selected && `There is nothing to replay.${note}`);
    if (
      selected &&
      (await confirmed(`Send ${exact(selected)} event(s) to ${subscriber}?${note}`, "Replay"))
    )
      await start("replay", request);
  }
  const controls = [
    h("label", {}, "The last minutes", minutes),
    h("label", { class: "choice" }, missed, "Only those for which it was never tried"),
    h("button", { id: "replay", disabled: isReadOnly() }, "Count and replay"),
  ];
  const submit = () => replay().catch((error) => show(outcome, error.message));
  return card("Replay", form(submit, { class: "row" }, ...controls), outcome);
}

/** @type {View} */
export function resource({ namespace, subject, pulse }) {
  const [heading, figures, declared, events] = ["row", "stack", "columns", "stack"].map((name) =>
    h("div", { class: name }),
  );
  const refreshEvents = latestEvents(events, namespace);
  const find = () =>
    /** @type {Json[]} */ (pulse.graph.nodes).find((node) => node.resource === subject);

  async function refresh() {
    const node = find();
    const { tone, words, cause } = health(node ?? {});
    const own = (/** @type {Json} */ row) => row.subscriber === subject || row.channel === subject;
    const rows = /** @type {Json[]} */ (pulse.graph.subscribers)
      .filter(own)
      .sort((one, other) => other.failing - one.failing);
    const title =
      rows.length > MOST_ROWS ? `${MOST_ROWS} of ${exact(rows.length)} subscribers` : "Deliveries";
    show(heading, h("h1", {}, subject), node && badge(words || "ready", tone));
    show(
      figures,
      cause && h("p", { class: `card ${tone}` }, cause),
      node?.kind === "Service" && serviceCard(node),
      rows.length > 0 && card(title, subscriberTable(rows.slice(0, MOST_ROWS))),
      jobsCard(pulse.graph.jobs.filter(own)),
    );
    const channel = node?.status?.channel ?? (node?.stores && subject);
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

  const replay = find()?.status && replayCard(namespace, subject, () => pulse.graph);
  return { content: [heading, figures, declared, replay, events], refresh };
}
