// Makes what is shown equal to what was built anew, and keeps every node that it can. A selection of text,
// a scrolled table and the keyboard's focus so outlast each refresh.

/** @typedef {(event: Event) => unknown} Listener */

/** @type {WeakMap<EventTarget, Record<string, Listener>>} */
const listeners = new WeakMap();

/** @type {(event: Event) => unknown} */
const dispatch = (event) =>
  event.currentTarget && listeners.get(event.currentTarget)?.[event.type]?.(event);

/** @type {(element: Element, type: string, listener: Listener) => void} */
export function listen(element, type, listener) {
  listeners.set(element, { ...listeners.get(element), [type]: listener });
  element.addEventListener(type, dispatch);
}

/** @type {(node: Node | undefined) => string | null} */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * A child with a `data-key` is matched by that, and any other by its place.
 * @param {Element} parent
 * @param {Node[]} wanted
 */
export function patchChildren(parent, wanted) {
  const keys = new Set(wanted.map(keyOf));
  for (const child of [...parent.childNodes])
    if (keyOf(child) && !keys.has(keyOf(child))) child.remove();
  const byKey = new Map([...parent.childNodes].map((child) => [keyOf(child), child]));
  wanted.forEach((next, place) => {
    const here = parent.childNodes[place];
    const old = keyOf(next) ? byKey.get(keyOf(next)) : here;
    const isSame = old?.nodeName === next.nodeName && keyOf(old) === keyOf(next);
    if (isSame) patch(old, next);
    if (!isSame || old !== here) parent.insertBefore(isSame ? old : next, here ?? null);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** @type {(old: Node, next: Node) => void} */
function patch(old, next) {
  if (!(old instanceof Element && next instanceof Element)) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  // Whether details are open is the reader's choice.
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    // The page's policy refuses a style that is set as an attribute.
    else if (name === "style") /** @type {HTMLElement} */ (old).style.cssText = value;
    else old.setAttribute(name, value);
  }
  if (old instanceof HTMLInputElement) old.checked = next.hasAttribute("checked");
  listeners.delete(old);
  for (const [type, listener] of Object.entries(listeners.get(next) ?? {}))
    listen(old, type, listener);
  patchChildren(old, [...next.childNodes]);
}
