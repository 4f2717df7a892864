/** @import {Json} from "../api.js" */
/** @import {View} from "../main.js" */
import { badge, code, empty, h, link, number, show, table } from "../dom.js";
import { health, worstFirst } from "../health.js";

const TONES = ["accent", "warn", "good", "dim"];

/** @type {(service: Json) => HTMLElement} */
export function serviceCard(service) {
  const { id, name, resource, url, traffic, askedTraffic } = service;
  // A Revision can be named more than once, as for two tags.
  const revisions = [
    ...Map.groupBy(/** @type {Json[]} */ (traffic), (target) => target.revisionName).values(),
  ];
  const percent = (/** @type {Json[]} */ targets) =>
    targets.reduce((sum, target) => sum + target.percent, 0);
  const tone = (/** @type {number} */ place) => TONES[place % TONES.length];
  const shares = revisions.map((targets, place) => {
    const share = h("span", { class: tone(place) });
    share.style.flex = String(percent(targets));
    return percent(targets) > 0 && share;
  });
  const rows = revisions.map((targets, place) => {
    const [{ revisionName, replicas, requests, errors }] = targets;
    const latest = targets.some((target) => target.latestRevision) ? " (latest)" : "";
    return [
      h("span", { class: tone(place) }, `● ${revisionName}${latest}`),
      `${percent(targets)}%`,
      targets.flatMap((target) => target.tag || []).join(", "),
      replicas ? number(replicas) : "none running",
      number(requests),
      number(errors),
    ];
  });
  const state = health(service);
  const asked = /** @type {Json[]} */ (askedTraffic ?? []).map(
    (target) => `${target.revisionName || "the latest"} ${target.percent ?? 0}%`,
  );
  return h(
    "section",
    { class: "card", "data-key": id },
    h("h2", {}, link(name, "resource", resource)),
    h("p", {}, badge(state.words || "ready", state.tone), " ", url && code(url)),
    state.cause && h("p", { class: state.tone }, state.cause),
    state.cause &&
      asked.length > 0 &&
      h("p", {}, `The split that was asked for: ${asked.join(", ")}.`),
    h("div", { class: "split", "aria-hidden": "true" }, ...shares),
    table(["Revision", "Traffic", "Tags", "Instances", "Requests", "Errors"], rows),
  );
}

/** @type {View} */
export function services({ pulse }) {
  const cards = h("div", { class: "stack" });
  const refresh = () => {
    const all = /** @type {Json[]} */ (pulse.graph.nodes).filter((node) => node.kind === "Service");
    show(
      cards,
      ...worstFirst(all).map(serviceCard),
      !all.length &&
        empty("No Services here", "A Knative Service that you apply shows its traffic split here."),
    );
  };
  return { content: [h("h1", {}, "Services"), cards], refresh };
}
