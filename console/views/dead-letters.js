/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { call } from "../api.js";
import { age, empty, failure, form, h, link, run, table } from "../dom.js";

const MOST_ROWS = 200;

/** @type {View} */
export function deadLetters({ namespace, subject, pulse }) {
  const owners = /** @type {Json[]} */ (pulse.graph.subscribers)
    .filter((row) => row.dead > 0)
    .map((row) => row.subscriber);
  const options = [...new Set([...owners, subject])]
    .filter(Boolean)
    .map((name) => h("option", { selected: name === subject }, name));
  const subscriber = h("select", { onchange: list }, h("option", { value: "" }, "All"), ...options);
  const type = h("input", { type: "search", placeholder: "Any" });
  const [outcome, letters] = [
    h("div", { class: "stack", role: "status" }),
    h("div", { class: "stack" }),
  ];
  const all = h(
    "button",
    { id: "redrive-all", type: "button", class: "primary", onclick: () => redrive(selection()) },
    "Redrive all that match",
  );

  /** @returns {Json} */
  function selection() {
    return {
      namespace,
      subscriber: subscriber.value || undefined,
      select: { types: type.value ? [type.value] : [] },
    };
  }

  /** @param {Json} request */
  async function redrive(request) {
    await run(outcome, async (onProgress) => {
      const { selected, delivered, failed, lastFailure } = (
        await call("redrive", request, onProgress)
      ).result;
      const rest = failed
        ? ` ${failed} failed and stay here; the last: ${failure(lastFailure)}`
        : "";
      return [
        h(
          "p",
          { class: `card ${failed ? "bad" : "good"}` },
          `Delivered ${delivered} of ${selected}.${rest}`,
        ),
      ];
    });
    await list();
  }

  /** @param {Json} letter */
  function row(letter) {
    const request = { namespace, subscriber: letter.subscriber, select: { ids: [letter.id] } };
    const body = h("div");
    const load = async () => {
      const { items } = await call("dead-letters", { ...request, withEvents: true, limit: 5 });
      return items.map(({ event }) => h("pre", { tabindex: 0 }, JSON.stringify(event, null, 2)));
    };
    const details = h(
      "details",
      { ontoggle: () => body.firstChild ?? run(body, load) },
      h("summary", {}, letter.type),
      body,
    );
    const button = h(
      "button",
      { onclick: () => redrive(request), "aria-label": `Redrive ${letter.id}` },
      "Redrive",
    );
    return [
      link(letter.id, "trace", letter.id),
      details,
      letter.subscriber,
      age(letter.deadLetteredAt),
      failure(letter),
      button,
    ];
  }

  async function list() {
    all.disabled = !subscriber.value;
    all.title = all.disabled ? "Choose a subscriber first" : "";
    await run(letters, async (onProgress) => {
      const { items, result } = await call(
        "dead-letters",
        { ...selection(), limit: MOST_ROWS },
        onProgress,
      );
      const unknown = result.unknown.map((/** @type {string} */ why) =>
        h("p", { class: "warn" }, `Nothing is known of ${why}`),
      );
      if (!items.length)
        return [
          ...unknown,
          empty(
            "No dead letters",
            "An event comes here when its attempts run out and no dead-letter sink takes it.",
          ),
        ];
      const more = result.more && h("p", { class: "dim" }, `These are the oldest ${MOST_ROWS}.`);
      return [
        ...unknown,
        h(
          "section",
          { class: "card" },
          table(["Id", "Event", "Subscriber", "Age", "Last error", "Action"], items.map(row)),
          more,
        ),
      ];
    });
  }

  list();
  const fields = [
    h("label", {}, "Subscriber", subscriber),
    h("label", { class: "wide" }, "Type", type),
    h("button", {}, "Refresh"),
    all,
  ];
  return {
    content: [
      h("h1", {}, "Dead letters"),
      form(list, { class: "card row" }, ...fields),
      outcome,
      letters,
    ],
  };
}
