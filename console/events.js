// Shows events. Their data comes as text, so that no number is rounded.

/** @import {Json} from "./api.js" */
import { call } from "./api.js";
import { badge, card, exact, h, link, show, table } from "./dom.js";

const LATEST = 8;

/** @type {(readable: Json) => string} */
const dataOf = ({ text, bytes, cut }) =>
  text === null
    ? `(${exact(bytes)} bytes that are not text)`
    : cut
      ? `${text}… (${exact(bytes)} bytes in all)`
      : text;

/** @type {(readable: Json) => HTMLElement} */
export function eventText(readable) {
  const attributes = Object.entries(readable.attributes).map(
    ([name, value]) => `${name}: ${value}`,
  );
  return h("pre", { tabindex: 0 }, [...attributes, "", dataOf(readable)].join("\n").trimEnd());
}

/** @type {(found: Json[]) => HTMLElement} */
export function eventTable(found) {
  const rows = found.map(({ id, type, channel, arrivedAt, preview, deadLetterOf }) => [
    link(id, "trace", id),
    new Date(arrivedAt).toLocaleString(),
    h("span", {}, `${type} `, deadLetterOf.length > 0 && badge("dead letter", "bad")),
    preview.attributes.subject,
    channel,
    h("code", {}, dataOf(preview)),
  ]);
  const keys = found.map(({ channel, partition, offset, arrivedAt }) =>
    [channel, partition, offset, arrivedAt].join(),
  );
  return table(["Id", "Arrived", "Type", "Subject", "Channel", "Data"], rows, keys);
}

/**
 * Keeps the latest events of a namespace or a channel in `place`. They are read again when a count has changed,
 * and now and then for what other replicas store.
 * @param {Element} place
 * @param {string} namespace
 * @returns {(stored: number, channel?: string) => Promise<void>}
 */
export function latestEvents(place, namespace) {
  let [seen, due] = [NaN, 0];
  return async (stored, channel) => {
    if (due === Infinity || (stored === seen && Date.now() < due)) return;
    [seen, due] = [stored, Infinity];
    const request = { namespace, channel, limit: LATEST, onlyRetained: true };
    const content = await call("search", request).then(
      ({ items }) =>
        items.length ? eventTable(items) : h("p", { class: "dim" }, "No event is retained here."),
      (error) => h("p", { class: "warn" }, `They are unknown: ${error.message}`),
    );
    show(place, card(channel ? `Latest events in ${channel}` : "Latest events", content));
    due = Date.now() + 15_000;
  };
}
