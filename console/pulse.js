// Turns successive graphs, which have only totals, into rates and a short history.

/** @import {Json} from "./api.js" */
/** @typedef {{at: number, stored: number, delivered: number, failed: number, backlog: number, dead: number}} Sample */

export const HISTORY_MS = 120_000;

/** @type {(items: Json[], pick: (item: Json) => number) => number} */
const sum = (items, pick) => items.reduce((total, item) => total + pick(item), 0);

export class Pulse {
  /** @type {Json} */
  graph = { nodes: [], edges: [], subscribers: [], namespaces: [] };
  /** @type {Sample[]} */
  history = [];
  /** @type {Map<string, number>} */
  #totals = new Map();
  /** @type {Map<string, number>} */
  #rates = new Map();

  /** @param {Json} graph */
  note(graph) {
    const at = performance.now();
    const seconds = (at - (this.history.at(-1)?.at ?? 0)) / 1000;
    /** @type {Map<string, number>} */
    const totals = new Map();
    for (const { id, intake, status, traffic } of graph.nodes) {
      const stored = intake ? intake.fromProducers + intake.fromWithin : 0;
      totals.set(id, status?.delivered ?? stored + sum(traffic ?? [], (target) => target.requests));
      totals.set(`${id} stored`, stored);
      totals.set(`${id} failed`, status?.failedAttempts ?? 0);
    }
    this.#rates = new Map(
      [...totals].map(([key, total]) => [
        key,
        Math.max(0, total - (this.#totals.get(key) ?? total)) / seconds,
      ]),
    );
    this.#totals = totals;
    this.graph = graph;
    this.history = this.history.filter((sample) => at - sample.at <= HISTORY_MS);
    this.history.push({
      at,
      stored: sum(graph.nodes, ({ id }) => this.rate(`${id} stored`)),
      delivered: sum(graph.nodes, ({ id, status }) => (status ? this.rate(id) : 0)),
      failed: sum(graph.nodes, ({ id }) => this.rate(`${id} failed`)),
      backlog: sum(graph.subscribers, (row) => row.backlog),
      dead: sum(graph.subscribers, (row) => row.dead),
    });
  }

  /**
   * Events a second through that node.
   * @param {string} id
   */
  rate(id) {
    return this.#rates.get(id) ?? 0;
  }
}
