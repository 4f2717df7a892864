// The only place that makes elements. A string always becomes text, never markup.

/** @import {Json} from "./api.js" */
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
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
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
 * Replaces the children, and leaves the focus on the link that had it.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function show(parent, ...children) {
  const links = () => [...parent.querySelectorAll("a")];
  const focused = links().findIndex((link) => link === document.activeElement);
  parent.replaceChildren();
  fill(parent, {}, children);
  links()[focused]?.focus({ preventScroll: true });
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

/** @type {(text: string, page: string, subject?: string) => HTMLElement} */
export const link = (text, page, subject = "") =>
  h("a", { href: `#/${page}/${encodeURIComponent(subject)}` }, text);

/** @type {(titles: string[], rows: Child[][]) => HTMLElement} */
export const table = (titles, rows) =>
  h(
    "table",
    {},
    h("thead", {}, h("tr", {}, ...titles.map((title) => h("th", { scope: "col" }, title)))),
    h("tbody", {}, ...rows.map((cells) => h("tr", {}, ...cells.map((cell) => h("td", {}, cell))))),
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
  show(place, bar);
  const outcome = await work((done, total) => (bar.value = done / (total || 1))).catch((error) => [
    h("p", { class: "card bad", role: "alert" }, error.message),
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
  response && response !== error ? `${error}: ${response.slice(0, 200)}` : error;

/** @type {(fields: Json) => string} */
export function mismatch({ clause, actual, error }) {
  const values = Object.entries(actual ?? {}).map(
    ([name, value]) => `${name} is ${value === null ? "absent" : JSON.stringify(value)}`,
  );
  return [clause, [error, ...values].filter(Boolean).join(", ")].filter(Boolean).join(", but ");
}
