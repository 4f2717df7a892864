/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { badge, card, code, empty, h, number, show, table } from "../dom.js";

const TONES = ["accent", "warn", "good", "dim"];

/** @type {(service: Json) => HTMLElement} */
function service({ name, url, ready, message, traffic }) {
  const targets = /** @type {Json[]} */ (traffic);
  const tone = (/** @type {number} */ place) => TONES[place % TONES.length];
  const shares = targets.map(({ percent }, place) => {
    const share = h("span", { class: tone(place) });
    share.style.flex = percent;
    return percent > 0 && share;
  });
  const rows = targets.map((target, place) => [
    h(
      "span",
      { class: tone(place) },
      `● ${target.revisionName}${target.latestRevision ? " (latest)" : ""}`,
    ),
    `${target.percent}%`,
    target.tag,
    target.replicas ? number(target.replicas) : "none running",
    number(target.requests),
    number(target.errors),
  ]);
  return card(
    name,
    h("p", {}, ready ? badge("ready", "good") : badge("not ready", "bad"), " ", url && code(url)),
    message && h("p", { class: "bad" }, message),
    h("div", { class: "split", "aria-hidden": "true" }, ...shares),
    table(["Revision", "Traffic", "Tag", "Instances", "Requests", "Errors"], rows),
  );
}

/** @type {View} */
export function services({ pulse }) {
  const cards = h("div", { class: "stack" });
  const refresh = () => {
    const all = /** @type {Json[]} */ (pulse.graph.nodes).filter((node) => node.kind === "Service");
    show(
      cards,
      ...all.map(service),
      !all.length &&
        empty("No Services here", "A Knative Service that you apply shows its traffic split here."),
    );
  };
  return { content: [h("h1", {}, "Services"), cards], refresh };
}
