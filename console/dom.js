// The only place that makes elements. A string always becomes text, never markup.

/** @import {Json} from "./api.js" */
import { addressOf } from "./address.js";
import { listen, patchChildren } from "./patch.js";

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | ((event: Event) => unknown) | undefined>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {E}
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") listen(element, name.slice(2), value);
    else if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @type {<T extends keyof HTMLElementTagNameMap>(tag: T, attributes?: Attributes, ...children: Child[]) => HTMLElementTagNameMap[T]} */
export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Makes the children equal to these. Those that are there are kept where they can be, so nothing may hold on
 * to the ones that are passed.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function show(parent, ...children) {
  const shown = children.flatMap((child) =>
    child ? [typeof child === "string" ? new Text(child) : child] : [],
  );
  patchChildren(parent, shown);
}

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) =>
  h("section", { class: "card" }, h("h2", {}, title), ...children);

/** @type {(title: string, ...advice: Child[]) => HTMLElement} */
export const empty = (title, ...advice) =>
  h("div", { class: "empty" }, h("strong", {}, title), ...advice);

/** @type {(text: string, tone: string) => HTMLElement} */
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);

/** @type {(text: string) => HTMLElement} */
export const code = (text) => h("code", {}, text);

/** @type {(text: string, page: string, subject?: string, params?: import("./address.js").Changes) => HTMLElement} */
export const link = (text, page, subject, params) =>
  h("a", { href: addressOf(page, subject, params) }, text);

/** @type {(text: string) => HTMLElement} */
export const problem = (text) => h("p", { class: "card bad", role: "alert" }, text);

/** @type {(unknown: string[]) => HTMLElement[]} */
export const gaps = (unknown) =>
  unknown.map((why) => h("p", { class: "card warn" }, `Nothing is known of ${why}`));

/** An answer that is not refreshed says when it was given. */
export const dated = () => h("p", { class: "dim" }, `As of ${new Date().toLocaleTimeString()}`);

/**
 * A row with a key keeps its elements when it moves.
 * @type {(titles: string[], rows: Child[][], keys?: string[]) => HTMLElement}
 */
export const table = (titles, rows, keys) =>
  h(
    "table",
    {},
    h("thead", {}, h("tr", {}, ...titles.map((title) => h("th", { scope: "col" }, title)))),
    h(
      "tbody",
      {},
      ...rows.map((cells, row) =>
        h(
          "tr",
          { "data-key": keys?.[row] },
          ...cells.map((cell, column) => h("td", { "data-title": titles[column] }, cell)),
        ),
      ),
    ),
  );

/** @type {(submit: () => unknown, attributes: Attributes, ...children: Child[]) => HTMLElement} */
export const form = (submit, attributes, ...children) =>
  h(
    "form",
    { ...attributes, onsubmit: (event) => (event.preventDefault(), submit()) },
    ...children,
  );

/**
 * Shows a progress bar in `place` during `work`, and then its outcome.
 * @param {Element} place
 * @param {(onProgress: (done: number, total: number) => void) => Promise<Child[]>} work
 */
export async function run(place, work) {
  const bar = h("progress", { "aria-label": "Working" });
  place.replaceChildren(bar);
  const outcome = await work((done, total) => (bar.value = done / (total || 1))).catch((error) => [
    problem(error.message),
  ]);
  // A later run has the last word.
  if (bar.parentNode === place) show(place, ...outcome);
}

/** @type {(value: number) => string} */
export const number = (value) =>
  value.toLocaleString("en", {
    notation: value < 10_000 ? "standard" : "compact",
    maximumFractionDigits: value < 10 || value >= 10_000 ? 1 : 0,
  });

/** @type {(value: number) => string} */
export const exact = (value) => value.toLocaleString("en");

/** @type {(time: string | null) => string} */
export function age(time) {
  if (!time) return "–";
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  /** @type {[number, string][]} */
  const units = [
    [86_400, "d"],
    [3600, "h"],
    [60, "m"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

/** @type {(fields: Json) => string} */
export const failure = ({ error, response }) =>
  response && response !== error ? `${error}: ${response}` : error;

/** @type {(fields: Json) => string} */
export function mismatch({ clause, actual, error }) {
  const values = Object.entries(actual ?? {}).map(
    ([name, value]) => `${name} is ${value === null ? "absent" : JSON.stringify(value)}`,
  );
  return [clause, [error, ...values].filter(Boolean).join(", ")].filter(Boolean).join(", but ");
}
