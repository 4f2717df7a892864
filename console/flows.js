// Draws a Sequence or a Parallel as one thing, and not as its channels and Subscriptions.

/** @import {Json} from "./api.js" */
import { worstFirst } from "./health.js";

/**
 * A flow is as well as its worst part, has the backlog of all, and has the rate of the channel that events enter.
 * @param {Json} graph
 * @returns {{nodes: Json[], edges: Json[]}}
 */
export function withWholeFlows({ nodes, edges }) {
  const byFlow = Map.groupBy(/** @type {Json[]} */ (nodes), (node) => node.flow ?? "");
  const whole = byFlow.get("") ?? [];
  byFlow.delete("");
  /** @type {Map<string, string>} */
  const ids = new Map();
  const replyTargets = new Set(
    /** @type {Json[]} */ (edges).filter(({ role }) => role === "reply").map(({ to }) => to),
  );
  for (const [resource, parts] of byFlow) {
    const [kind, name] = resource.split("/");
    const [worst] = worstFirst(parts);
    const { id } =
      parts.find((part) => part.intake && !replyTargets.has(part.id)) ??
      parts.find((part) => part.intake) ??
      worst;
    const total = (/** @type {string} */ field) =>
      parts.reduce((sum, part) => sum + (part.status?.[field] ?? 0), 0);
    const status = {
      ...worst.status,
      backlog: total("backlog"),
      delayed: total("delayed"),
      dead: total("dead"),
    };
    parts.forEach((part) => ids.set(part.id, id));
    whole.push({
      ...worst,
      id,
      name,
      resource,
      status,
      canPause: true,
      kind: kind[0].toUpperCase() + kind.slice(1),
      parts: parts.map((part) => part.resource),
    });
  }
  /** @type {Map<string, Json>} */
  const joined = new Map();
  for (const edge of edges) {
    const [from, to] = [edge.from, edge.to].map((id) => ids.get(id) ?? id);
    if (from !== to) joined.set(`${from} ${to} ${edge.role}`, { ...edge, from, to });
  }
  return { nodes: whole, edges: [...joined.values()] };
}
