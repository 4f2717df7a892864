// What can be done on a resource's page.

/** @import {Json} from "../api.js" */
import { call, isReadOnly, start } from "../api.js";
import { confirmed } from "../confirm.js";
import {
  badge,
  card,
  dated,
  exact,
  failure,
  form,
  gaps,
  h,
  link,
  run,
  show,
  table,
} from "../dom.js";

const MOST_ATTEMPTS = 50;

/** @type {(namespace: string, subscriber: string, graph: () => Json) => HTMLElement} */
export function replayCard(namespace, subscriber, graph) {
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

/**
 * @param {string} namespace
 * @param {string} name
 * @param {boolean} isPaused
 * @param {Element} outcome
 */
export function pauseButton(namespace, name, isPaused, outcome) {
  const others = "Only this server has it; do the same on any other replica.";
  const toggle = () =>
    call("pause", { namespace, name, paused: !isPaused }).then(
      ({ result }) => show(outcome, result.shared && others),
      (error) => show(outcome, error.message),
    );
  return h(
    "button",
    { id: "pause", disabled: isReadOnly(), onclick: toggle },
    isPaused ? "Resume" : "Pause",
  );
}

/** @type {(namespace: string, channel: string) => HTMLElement} */
export function sendCard(namespace, channel) {
  const sample = {
    specversion: "1.0",
    id: `test-${Date.now()}`,
    source: "/leat/console",
    type: "test",
    datacontenttype: "application/json",
    data: {},
  };
  const event = h(
    "textarea",
    { id: "test-event", rows: 8, spellcheck: "false" },
    JSON.stringify(sample, null, 2),
  );
  const outcome = h("p", { role: "status" });
  async function send() {
    const typed = event.value;
    JSON.parse(typed);
    if (
      !(await confirmed(
        `Send 1 event to ${channel}? Its subscribers get it like any other.`,
        "Send",
      ))
    )
      return;
    // As it was typed, since parsing would round its numbers.
    const { id, repeat } = (
      await call("send", `{"event":${typed},${JSON.stringify({ namespace, channel }).slice(1)}`)
    ).result;
    show(outcome, repeat ? "It was dropped as a repeat of " : "Sent ", link(id, "trace", id));
  }
  const submit = () => send().catch((error) => show(outcome, error.message));
  const controls = [
    h("label", {}, "An event, in JSON", event),
    h("div", {}, h("button", { id: "send", disabled: isReadOnly() }, "Send")),
  ];
  return card("Send a test event", form(submit, { class: "stack" }, ...controls), outcome);
}

/** @type {(namespace: string, subscriber: string) => HTMLElement} */
export function historyCard(namespace, subscriber) {
  const results = h("div", { class: "stack" });
  const read = () =>
    run(results, async (onProgress) => {
      const { items, result } = await call(
        "history",
        { namespace, subscriber, limit: MOST_ATTEMPTS },
        onProgress,
      );
      const rows = items.map((attempt) => [
        link(attempt.id, "trace", attempt.id),
        new Date(attempt.at).toLocaleString(),
        attempt.kind === "delivery" ? String(attempt.attempt) : attempt.kind,
        badge(
          String(attempt.status ?? attempt.outcome),
          attempt.outcome === "failed" ? "bad" : "good",
        ),
        `${attempt.milliseconds.toFixed(1)} ms`,
        failure(attempt),
      ]);
      const note = !result.on
        ? 'It keeps none now; the annotation leat.dev/history: "true" turns that on.'
        : result.more
          ? "These are the latest; leat history lists more."
          : !rows.length && "No attempt is recorded.";
      return [
        ...gaps(result.unknown),
        rows.length > 0 && table(["Id", "Time", "Attempt", "Status", "Duration", "Error"], rows),
        note && h("p", { class: "dim" }, note),
        dated(),
      ];
    });
  return card(
    "History",
    h("div", {}, h("button", { id: "history", onclick: read }, "Show the latest attempts")),
    results,
  );
}
