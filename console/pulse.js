// Turns successive graphs, which have only totals, into rates.

/** @import {Json} from "./api.js" */
/** @typedef {{at: number, backlog: number, dead: number}} Sample */

/** @type {(items: Json[], pick: (item: Json) => number) => number} */
const sum = (items, pick) => items.reduce((total, item) => total + pick(item), 0);

/**
 * A node's counters, each under a name of its own. A Service has one for each Revision, since a change of its
 * traffic brings others with their old counts.
 * @param {Json} node
 * @returns {Map<string, number>}
 */
function counters({ id, intake, status, traffic = [] }) {
  /** @type {Map<string, number>} */
  const all = new Map();
  if (status) all.set(`${id} delivered`, status.delivered);
  else if (intake) all.set(`${id} taken`, intake.fromProducers + intake.fromWithin);
  for (const { revisionName, requests } of traffic) all.set(`${id} ${revisionName}`, requests);
  return all;
}

export class Pulse {
  /** @type {Json} */
  graph = { nodes: [], edges: [], subscribers: [], namespaces: [], jobs: [], unknown: [] };
  /** @type {Sample | undefined} */
  latest;
  /** What the namespace has counted since the server started. */
  stored = { total: 0, rate: 0 };
  delivered = { total: 0, rate: 0 };
  /** @type {Map<string, number>} */
  #totals = new Map();
  /** @type {Map<string, number>} */
  #rates = new Map();

  /** @param {Json} graph */
  note(graph) {
    const [at, earlier] = [Date.now(), this.#totals];
    const seconds = (at - (this.latest?.at ?? 0)) / 1000;
    [this.#totals, this.#rates, this.graph] = [new Map(), new Map(), graph];
    /** @type {Json[]} */
    const nodes = graph.nodes;
    for (const node of nodes) {
      for (const [name, total] of counters(node)) {
        const rise = Math.max(0, total - (earlier.get(name) ?? total));
        this.#totals.set(name, total);
        this.#rates.set(node.id, this.rate(node.id) + rise / seconds);
      }
    }
    // An event that passes through a source's outbox into a channel is counted only there.
    const stores = nodes.filter((node) => node.stores && node.intake);
    const ids = new Set(stores.map(({ id }) => id));
    const feeders = new Set(
      /** @type {Json[]} */ (graph.edges).filter(({ to }) => ids.has(to)).map(({ from }) => from),
    );
    const senders = nodes.filter(
      ({ id, status, isSource }) => status && !(isSource && feeders.has(id)),
    );
    this.stored = {
      total: sum(stores, ({ intake }) => intake.fromProducers + intake.fromWithin),
      rate: sum(stores, ({ id }) => this.rate(id)),
    };
    this.delivered = {
      total: sum(senders, ({ status }) => status.delivered),
      rate: sum(senders, ({ id }) => this.rate(id)),
    };
    this.latest = {
      at,
      backlog: sum(graph.subscribers, (row) => row.backlog),
      dead: sum(graph.subscribers, (row) => row.dead) + graph.deadInDeleted,
    };
  }

  /**
   * Events a second through that node.
   * @param {string} id
   */
  rate(id) {
    return this.#rates.get(id) ?? 0;
  }
}
