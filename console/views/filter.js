/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { remember } from "../address.js";
import { call } from "../api.js";
import { badge, card, dated, empty, form, h, mismatch, run, table } from "../dom.js";

const SAMPLE = {
  specversion: "1.0",
  id: "1",
  source: "/shop",
  type: "order.created",
  datacontenttype: "application/json",
  data: { total: 120 },
};

/** @type {(name: string, verdict: Json) => (string | HTMLElement)[]} */
const row = (name, verdict) => [
  verdict.via ? `${name}, through ${verdict.via.at(-1)}` : name,
  verdict.channel ?? "",
  verdict.matches
    ? badge("matches", "good")
    : badge(verdict.matches === null ? "maybe" : "no match", "dim"),
  mismatch(verdict),
];

/** @type {View} */
export function filter({ namespace, params, pulse }) {
  const brokers = /** @type {Json[]} */ (pulse.graph.nodes)
    .filter((node) => node.kind === "Broker")
    .map((node) => node.name);
  const chosen = params.get("broker") ?? (brokers.includes("default") ? "default" : brokers[0]);
  const broker = h(
    "select",
    { id: "broker" },
    ...brokers.map((name) => h("option", { selected: name === chosen }, name)),
  );
  const event = h(
    "textarea",
    { id: "event", rows: 14, spellcheck: "false" },
    params.get("event") ?? JSON.stringify(SAMPLE, null, 2),
  );
  const cesql = h("input", {
    id: "cesql",
    value: params.get("cesql") ?? "",
    placeholder: "type LIKE 'order.%'",
    spellcheck: "false",
  });
  const data = h("input", {
    id: "data-filter",
    value: params.get("data") ?? "",
    placeholder: "data.total > 100",
    spellcheck: "false",
  });
  const filters = h(
    "textarea",
    { id: "filters", rows: 3, spellcheck: "false", placeholder: "- prefix: {type: order.}" },
    params.get("filters") ?? "",
  );
  const results = h(
    "div",
    { class: "stack", "aria-live": "polite" },
    empty("Which Triggers would take it?", "Nothing is sent."),
  );
  const test = () =>
    run(results, async () => {
      remember({
        broker: broker.value,
        event: event.value,
        cesql: cesql.value,
        data: data.value,
        filters: filters.value,
      });
      JSON.parse(event.value);
      // As it was typed, since parsing would round its numbers.
      const request = `{"event":${event.value},${JSON.stringify({ namespace, broker: broker.value || undefined, cesql: cesql.value || undefined, dataFilter: data.value || undefined, filters: filters.value.trim() ? filters.value : undefined }).slice(1)}`;
      const { items, result } = await call("explain", request);
      const rows = [
        ...(result.cesql ? [row("Your filter", result.cesql)] : []),
        ...(result.filters ? [row("Your filters", result.filters)] : []),
        ...(result.dataFilter ? [row("Your data filter", result.dataFilter)] : []),
        ...items.map((item) => row(item.subscriber, item)),
      ];
      const typed =
        result.typedAttributes.length > 0 &&
        h(
          "p",
          { class: "card warn" },
          `In binary mode, ${result.typedAttributes.join(" and ")} would arrive as text, which a filter may judge otherwise. Try it in quotes too.`,
        );
      return [
        typed,
        ...result.warnings.map((/** @type {string} */ warning) =>
          h("p", { class: "card warn" }, warning),
        ),
        rows.length
          ? card("Verdicts", table(["Filter", "Channel", "Verdict", "Why not"], rows), dated())
          : empty("There is no Trigger here"),
      ];
    });
  const fields = [
    h("label", {}, "Sent to the Broker", broker),
    h("label", {}, "An event, in JSON", event),
    h("label", {}, "A CESQL filter to try as well", cesql),
    h("label", {}, "A Trigger's filters, in YAML", filters),
    h("label", {}, "A data filter, in CEL", data),
    h("div", {}, h("button", { class: "primary" }, "Test")),
  ];
  return {
    content: [
      h("h1", {}, "Filters"),
      h("div", { class: "columns" }, form(test, { class: "card stack" }, ...fields), results),
    ],
  };
}
