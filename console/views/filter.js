/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { call } from "../api.js";
import { badge, card, empty, form, h, mismatch, run, table } from "../dom.js";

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
  name,
  verdict.matches ? badge("matches", "good") : badge("no match", "dim"),
  mismatch(verdict),
];

/** @type {View} */
export function filter({ namespace }) {
  const event = h(
    "textarea",
    { id: "event", rows: 14, spellcheck: "false" },
    JSON.stringify(SAMPLE, null, 2),
  );
  const cesql = h("input", {
    id: "cesql",
    placeholder: "type LIKE 'order.%'",
    spellcheck: "false",
  });
  const data = h("input", {
    id: "data-filter",
    placeholder: "data.total > 100",
    spellcheck: "false",
  });
  const results = h(
    "div",
    { class: "stack", "aria-live": "polite" },
    empty("Which Triggers would take it?", "Nothing is sent."),
  );
  const test = () =>
    run(results, async () => {
      JSON.parse(event.value);
      // As it was typed, since parsing would round its numbers.
      const request = `{"event":${event.value},${JSON.stringify({ namespace, cesql: cesql.value || undefined, dataFilter: data.value || undefined }).slice(1)}`;
      const { items, result } = await call("explain", request);
      const rows = [
        ...(result.cesql ? [row("Your filter", result.cesql)] : []),
        ...(result.dataFilter ? [row("Your data filter", result.dataFilter)] : []),
        ...items.map((item) => row(item.subscriber, item)),
      ];
      return [
        rows.length
          ? card("Verdicts", table(["Filter", "Verdict", "Why not"], rows))
          : empty("There is no Trigger here"),
      ];
    });
  const fields = [
    h("label", {}, "An event, in JSON", event),
    h("label", {}, "A CESQL filter to try as well", cesql),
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
