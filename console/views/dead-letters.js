/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { remember } from "../address.js";
import { call, isReadOnly, start } from "../api.js";
import { confirmed } from "../confirm.js";
import {
  age,
  card,
  dated,
  empty,
  exact,
  failure,
  form,
  gaps,
  h,
  link,
  problem,
  show,
  table,
} from "../dom.js";
import { eventText } from "../events.js";
import { jobsCard } from "../jobs.js";

/** @typedef {{subscriber: string, earlier?: boolean, select: Json}} Part */

const PAGE_ROWS = 50;
const MOST_CAUSES = 10;

/** @type {View} */
export function deadLetters({ namespace, subject, params, pulse }) {
  const subscriber = h(
    "select",
    { id: "subscriber", onchange: () => list(0) },
    h("option", {}, subject),
  );
  const type = h(
    "select",
    { id: "type", onchange: () => list(0) },
    h("option", {}, params.get("type")),
  );
  const status = h("input", {
    id: "status",
    type: "number",
    min: 0,
    max: 999,
    placeholder: "Any",
    value: params.get("status") ?? "",
  });
  const text = h("input", {
    id: "text",
    type: "search",
    placeholder: "In an attribute or the data",
    value: params.get("text") ?? "",
  });
  const [outcome, jobs, letters] = [1, 2, 3].map(() => h("div", { class: "stack" }));
  outcome.role = "status";

  /** What is on the screen, with the selection that gave it. Every action goes by this, and never by the form. */
  let listed = {
    select: /** @type {Json} */ ({}),
    page: Math.max(0, Math.trunc(Number(params.get("page")) || 0)),
    items: /** @type {Json[]} */ ([]),
    result: /** @type {Json} */ ({}),
    stamp: dated(),
  };
  const [chosen, busy, types] = [new Set(), new Set(), new Set()];
  /** @type {Map<string, Json | string>} */
  const opened = new Map();
  let [asked, jobStates, turn] = [0, "", Promise.resolve()];

  /** @type {(select: HTMLSelectElement, any: string, names: Iterable<string>) => void} */
  function offer(select, any, names) {
    const { value } = select;
    const all = [...new Set([...names, value])].filter(Boolean).sort();
    show(
      select,
      h("option", { value: "" }, any),
      ...all.map((name) => h("option", { value: name, "data-key": name }, name)),
    );
    select.value = value;
  }

  /** @param {number} page */
  async function list(page) {
    const ticket = ++asked;
    remember(
      { type: type.value, status: status.value, text: text.value.trim(), page: page || undefined },
      subscriber.value,
    );
    const select = {
      types: type.value ? [type.value] : [],
      statuses: status.value ? [Number(status.value)] : [],
      text: text.value.trim() || undefined,
    };
    const request = {
      namespace,
      subscriber: subscriber.value || undefined,
      select,
      summary: true,
      skip: page * PAGE_ROWS,
      limit: PAGE_ROWS,
    };
    try {
      const { items, result } = await call("dead-letters", request);
      if (ticket !== asked) return;
      if (!items.length && page > 0)
        return list(Math.max(0, Math.ceil(result.total / PAGE_ROWS) - 1));
      listed = { select: { ...select, until: result.until }, page, items, result, stamp: dated() };
      for (const names of [chosen, opened]) {
        for (const name of names.keys())
          if (!items.some(({ letter }) => letter === name)) names.delete(name);
      }
      Object.keys(result.types).forEach((name) => types.add(name));
      offer(type, "Any", types);
      draw();
    } catch (error) {
      if (ticket === asked) show(letters, problem(/** @type {Error} */ (error).message));
    }
  }

  /**
   * Actions take turns, since a subscriber has one redrive at a time.
   * @param {() => Promise<unknown>} action
   */
  function inTurn(action) {
    show(outcome);
    turn = turn
      .then(action)
      .catch((error) => show(outcome, problem(error.message)))
      .then(() => list(listed.page));
  }

  /** @type {(operation: string, parts: Part[], extra: Json) => Promise<number>} */
  async function applyTo(operation, parts, extra) {
    let count = 0;
    for (const part of parts)
      count += (await call(operation, { namespace, ...part, ...extra })).result.selected;
    return count;
  }

  /** @type {(rows: Json[]) => Part[]} */
  const partsOf = (rows) =>
    [...Map.groupBy(rows, (row) => `${row.subscriber} ${row.earlier}`).values()].map((own) => ({
      subscriber: own[0].subscriber,
      earlier: own[0].earlier,
      select: own[0].letter ? { letters: own.map(({ letter }) => letter) } : listed.select,
    }));

  /** @param {"redrive" | "purge"} operation */
  async function askAndApply(operation) {
    const all = partsOf(
      chosen.size ? listed.items.filter(({ letter }) => chosen.has(letter)) : listed.result.causes,
    );
    const exists = (/** @type {Part} */ part) =>
      /** @type {Json[]} */ (pulse.graph.subscribers).some(
        (row) => row.exists && row.subscriber === part.subscriber,
      );
    const parts = operation === "purge" ? all : all.filter(exists);
    const count = `${exact(await applyTo(operation, parts, { dryRun: true }))} dead letter(s)`;
    const names = new Set(parts.map((part) => part.subscriber));
    const whose = names.size === 1 ? [...names][0] : `${names.size} subscribers`;
    if (operation === "redrive") {
      const note = parts.length < all.length ? " Those of deleted subscribers stay." : "";
      if (await confirmed(`Send ${count} again? They go to ${whose}.${note}`, "Redrive"))
        inTurn(() => Promise.all(parts.map((part) => start(operation, { namespace, ...part }))));
    } else if (await confirmed(`Delete ${count} for good? They are of ${whose}.`, "Purge")) {
      inTurn(async () =>
        show(
          outcome,
          h("p", { class: "card" }, `Purged ${exact(await applyTo(operation, parts, {}))}.`),
        ),
      );
    }
  }

  /** @param {Json} letter */
  function row(letter) {
    const name = letter.letter;
    async function load() {
      if (opened.has(name)) return;
      const request = { namespace, ...partsOf([letter])[0], withText: true };
      opened.set(
        name,
        await call("dead-letters", request).then(
          ({ items }) => items[0]?.readable ?? "It has left the queue.",
          (error) => error.message,
        ),
      );
      draw();
    }
    function redrive() {
      if (busy.has(name)) return;
      busy.add(name);
      inTurn(() => applyTo("redrive", partsOf([letter]), { detach: true }));
      turn = turn.then(() => void (busy.delete(name), draw()));
      draw();
    }
    const toggle = () => (chosen.delete(name) || chosen.add(name), draw());
    const content = opened.get(name);
    return [
      h(
        "span",
        { class: "choice" },
        h("input", {
          type: "checkbox",
          checked: chosen.has(name),
          onchange: toggle,
          "aria-label": `Choose ${letter.id}`,
        }),
        link(letter.id, "trace", letter.id),
      ),
      h(
        "details",
        { ontoggle: load },
        h("summary", {}, letter.type),
        typeof content === "object" ? eventText(content) : content,
      ),
      letter.subscriber + (letter.earlier ? " (earlier)" : ""),
      age(letter.deadLetteredAt),
      letter.lastRedrive ? `in a redrive, ${failure(letter.lastRedrive)}` : failure(letter),
      h(
        "button",
        {
          class: "redrive",
          onclick: redrive,
          disabled: isReadOnly() || busy.has(name),
          "aria-label": `Redrive ${letter.id}`,
        },
        "Redrive",
      ),
    ];
  }

  function draw() {
    const { items, result, page, stamp } = listed;
    const unknown = gaps(result.unknown);
    if (!items.length) {
      const advice =
        "An event comes here when its attempts run out and no dead-letter sink takes it.";
      return show(letters, ...unknown, empty("No dead letters", advice), stamp.cloneNode(true));
    }
    const causes = /** @type {Json[]} */ (result.causes).slice(0, MOST_CAUSES).map((cause) => [
      link(`${exact(cause.count)} of ${cause.subscriber}`, "dead-letters", cause.subscriber, {
        type: listed.select.types[0],
        text: listed.select.text,
        status: cause.status ?? 0,
      }),
      String(cause.status ?? "no answer"),
      failure(cause),
    ]);
    const which = chosen.size ? `${chosen.size} chosen` : `all ${exact(result.total)}`;
    /** @type {(operation: "redrive" | "purge", title: string) => HTMLElement} */
    const action = (operation, title) =>
      h(
        "button",
        {
          id: `${operation}-all`,
          class: operation === "redrive" && "primary",
          disabled: isReadOnly(),
          onclick: () =>
            askAndApply(operation).catch((error) => show(outcome, problem(error.message))),
        },
        `${title} ${which}`,
      );
    const first = page * PAGE_ROWS;
    const bar = h(
      "div",
      { class: "row" },
      h(
        "h2",
        {},
        `${exact(first + 1)} to ${exact(first + items.length)} of ${exact(result.total)}, oldest first`,
      ),
      h("button", { id: "previous", disabled: !page, onclick: () => list(page - 1) }, "Previous"),
      h("button", { id: "next", disabled: !result.more, onclick: () => list(page + 1) }, "Next"),
      action("redrive", "Redrive"),
      action("purge", "Purge"),
    );
    const rows = table(
      ["Id", "Event", "Subscriber", "Age", "Error", "Action"],
      items.map(row),
      items.map(({ letter }) => letter),
    );
    const byCause =
      result.causes.length > MOST_CAUSES
        ? `The ${MOST_CAUSES} largest of ${result.causes.length} causes`
        : "By cause";
    show(
      letters,
      ...unknown,
      card(byCause, table(["Dead letters", "Status", "Latest error"], causes)),
      h("section", { class: "card" }, bar, rows),
      stamp.cloneNode(true),
    );
  }

  function refresh() {
    const redrives = /** @type {Json[]} */ (pulse.graph.jobs).filter(
      ({ job }) => job === "redrive",
    );
    show(jobs, jobsCard(redrives));
    offer(
      subscriber,
      "All",
      /** @type {Json[]} */ (pulse.graph.subscribers)
        .filter((row) => row.dead > 0)
        .map((row) => row.subscriber),
    );
    // The list is read when the page opens, and again when a redrive has ended, whoever began it.
    const states = `ended ${redrives.map((job) => job.endedAt).filter(Boolean)}`;
    if (states !== jobStates) list(listed.page);
    jobStates = states;
  }

  const fields = [
    h("label", {}, "Subscriber", subscriber),
    h("label", {}, "Type", type),
    h("label", {}, "Status", status),
    h("label", { class: "wide" }, "Text", text),
    h("button", { id: "refresh" }, "Refresh"),
  ];
  return {
    content: [
      h("h1", {}, "Dead letters"),
      form(() => list(0), { class: "card row" }, ...fields),
      outcome,
      jobs,
      letters,
    ],
    refresh,
  };
}
