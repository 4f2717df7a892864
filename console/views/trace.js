/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { call } from "../api.js";
import { badge, card, empty, failure, form, h, mismatch, run, show, table } from "../dom.js";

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
    "attempts" in delivery &&
      `after ${delivery.attempts} attempt(s), ${delivery.destination} ${failure(delivery)}`,
    delivery.due && `next at ${new Date(delivery.due).toLocaleTimeString()}`,
    ...(delivery.controls ?? []),
    delivery.note,
  ]
    .filter(Boolean)
    .join("; ");

/** @type {(sighting: Json) => HTMLElement} */
const sighting = ({ channel, arrivedAt, type, source, retained, deliveries }) =>
  card(
    `Arrived in ${channel}, ${new Date(arrivedAt).toLocaleString()}`,
    h("p", { class: "dim" }, `${type} from ${source}`),
    table(
      ["Subscriber", "State", "Details"],
      deliveries.map((/** @type {Json} */ own) => [
        own.subscriber,
        badge(own.state, TONES[own.state] ?? "dim"),
        details(own),
      ]),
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
      history.replaceState(null, "", `#/trace/${encodeURIComponent(id.value)}`);
      const { items, result } = await call("trace", { namespace, id: id.value }, onProgress);
      const unknown = result.unknown.map((/** @type {string} */ why) =>
        h("p", { class: "warn" }, `Nothing is known of ${why}`),
      );
      const nothing = empty(
        "No such event",
        `It is not among the ${result.searched} that are retained here: it never arrived, or has aged out.`,
      );
      return [...unknown, ...(items.length ? items.map(sighting) : [nothing])];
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
