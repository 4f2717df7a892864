/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { remember } from "../address.js";
import { call } from "../api.js";
import {
  badge,
  card,
  dated,
  empty,
  failure,
  form,
  gaps,
  h,
  link,
  mismatch,
  run,
  show,
  table,
} from "../dom.js";
import { eventText } from "../events.js";

/** @type {Record<string, string>} */
const TONES = {
  delivered: "good",
  redriven: "good",
  retrying: "warn",
  waiting: "accent",
  delayed: "accent",
  "in flight": "accent",
  "dead-lettered": "bad",
  purged: "bad",
};

/** @type {(delivery: Json) => string} */
const details = (delivery) =>
  [
    delivery.clause && mismatch(delivery),
    delivery.deliveredAt
      ? `at ${new Date(delivery.deliveredAt).toLocaleTimeString()}, by attempt ${delivery.attempts}`
      : "attempts" in delivery &&
        `after ${delivery.attempts} attempt(s), ${delivery.destination} ${failure(delivery)}`,
    delivery.earlierError && `before that: ${delivery.earlierError}`,
    delivery.due && `next at ${new Date(delivery.due).toLocaleTimeString()}`,
    ...(delivery.controls ?? []),
    delivery.note,
  ]
    .filter(Boolean)
    .join("; ");

/** @type {(attempt: Json) => HTMLElement} */
const attempt = (tried) =>
  h(
    "div",
    { class: "dim" },
    `${new Date(tried.at).toLocaleTimeString()}, ${tried.kind}: ${failure(tried) ?? tried.status ?? tried.outcome}, in ${tried.milliseconds.toFixed(1)} ms`,
  );

/** @type {(sighting: Json) => HTMLElement} */
const sighting = ({
  id,
  causedBy,
  channel,
  arrivedAt,
  type,
  source,
  retained,
  repeatsDropped,
  readable,
  deliveries,
}) =>
  card(
    `Arrived in ${channel}, ${new Date(arrivedAt).toLocaleString()}`,
    causedBy &&
      h(
        "p",
        { class: "dim" },
        "It follows from ",
        link(causedBy.id, "trace", causedBy.id),
        `, through ${causedBy.subscriber} of ${causedBy.channel}.`,
      ),
    h("details", {}, h("summary", {}, `${id}: ${type} from ${source}`), eventText(readable)),
    table(
      ["Subscriber", "State", "Details"],
      deliveries.map((/** @type {Json} */ own) => [
        link(own.subscriber, "resource", own.subscriber),
        badge(own.state, TONES[own.state] ?? "dim"),
        h("div", {}, details(own), ...(own.history ?? []).map(attempt)),
      ]),
    ),
    repeatsDropped > 0 &&
      h(
        "p",
        { class: "warn" },
        `It came ${repeatsDropped} more time(s), and was dropped as a repeat.`,
      ),
    !retained &&
      h(
        "p",
        { class: "dim" },
        "The event itself has aged out, so nothing is known of other subscribers.",
      ),
  );

/** @type {View} */
export function trace({ namespace, subject }) {
  const id = h("input", { id: "event-id", value: subject, required: true, spellcheck: "false" });
  const results = h("div", { class: "stack", "aria-live": "polite" });
  const search = () =>
    run(results, async (onProgress) => {
      remember({}, id.value.trim());
      const { items, result } = await call(
        "trace",
        { namespace, id: id.value.trim(), withText: true },
        onProgress,
      );
      const more =
        result.more &&
        h(
          "p",
          { class: "card warn" },
          "There is more; these are the latest arrivals of the id, its dead letters, and the first of what followed.",
        );
      const nothing = empty(
        "No such event",
        `It is not among the ${result.searched} that are retained here: it never arrived, or has aged out.`,
      );
      const timeline = h("div", { class: "stack timeline" }, ...items.map(sighting));
      return [...gaps(result.unknown), more, items.length ? timeline : nothing, dated()];
    });
  if (subject) search();
  else
    show(
      results,
      empty("Where did it go?", "Give an event's id to see what each subscriber has done with it."),
    );
  const fields = [
    h("label", { class: "wide" }, "Event id", id),
    h("button", { class: "primary" }, "Trace"),
  ];
  return {
    content: [h("h1", {}, "Trace"), form(search, { class: "card row" }, ...fields), results],
  };
}
