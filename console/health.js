/** @import {Json} from "./api.js" */
import { exact } from "./dom.js";

const ORDER = ["bad", "warn", "accent", "good", "dim"];

/**
 * Judges a node of the graph.
 * @param {Json} node
 * @returns {{tone: string, words: string, cause?: string}}
 */
export function health({ ready, settling, message, trouble, status }) {
  if (ready === false && !settling) return { tone: "bad", words: "not ready", cause: message };
  if (status?.paused) return { tone: "warn", words: "paused" };
  if (status?.failing || status?.retrying)
    return {
      tone: "bad",
      words: "failing",
      cause: status.error ?? "its events have failed, and wait for their retries",
    };
  if (status?.stall) return { tone: "bad", words: "stalled", cause: status.stall };
  if (status?.dead)
    return { tone: "warn", words: `${exact(status.dead)} dead`, cause: status.error };
  if (settling) return { tone: "accent", words: "starting", cause: message };
  if (trouble && !status) return { tone: "warn", words: "degraded", cause: trouble };
  return { tone: ready ? "good" : "dim", words: "" };
}

/** @type {(node: Json) => boolean} */
export const needsAttention = (node) => ["bad", "warn"].includes(health(node).tone);

/** @type {(nodes: Json[]) => Json[]} */
export const worstFirst = (nodes) =>
  nodes
    .map((node) => ({ node, rank: ORDER.indexOf(health(node).tone) }))
    .sort((one, other) => one.rank - other.rank)
    .map(({ node }) => node);
