// The page's state lives in its address: #/PAGE/SUBJECT?ns=NAMESPACE&NAME=VALUE.

/** @typedef {Record<string, string | number | undefined>} Changes */

export function current() {
  const [, path, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  const [, page = "", encoded = ""] = path.split("/");
  // Unlike decodeURIComponent, this lets a stray % pass.
  const subject = new URLSearchParams(`s=${encoded}`).get("s") ?? "";
  const params = new URLSearchParams(query);
  return { page, subject, params, namespace: params.get("ns") ?? "default" };
}

/**
 * The address of a page, in the present namespace unless `params` names another.
 * @param {string} page
 * @param {string} [subject]
 * @param {Changes} [params]
 */
export function addressOf(page, subject = "", params = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries({ ns: current().namespace, ...params })) {
    if (value !== undefined && value !== "" && !(name === "ns" && value === "default"))
      query.set(name, String(value));
  }
  return `#/${page}${subject && `/${encodeURIComponent(subject)}`}${query.size ? `?${query}` : ""}`;
}

/**
 * Notes a change in the address, without opening the page anew.
 * @param {Changes} changes
 * @param {string} [subject]
 */
export function remember(changes, subject = current().subject) {
  const { page, params } = current();
  history.replaceState(
    null,
    "",
    addressOf(page, subject, { ...Object.fromEntries(params), ...changes }),
  );
}
