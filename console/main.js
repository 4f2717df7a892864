// Chooses the page, and keeps its figures fresh.

/** @import {Child} from "./dom.js" */
import { addressOf, current } from "./address.js";
import { SignedOut, call, isReadOnly, takeToken } from "./api.js";
import { badge, code, empty, h, show } from "./dom.js";
import { Pulse } from "./pulse.js";
import { deadLetters } from "./views/dead-letters.js";
import { filter } from "./views/filter.js";
import { overview } from "./views/overview.js";
import { resource } from "./views/resource.js";
import { search } from "./views/search.js";
import { services } from "./views/services.js";
import { trace } from "./views/trace.js";

/** @typedef {{namespace: string, subject: string, params: URLSearchParams, pulse: Pulse}} Context */
/** @typedef {(context: Context) => {content: Child[], refresh?: () => void}} View */

const POLL_INTERVAL_MS = 1500;
/** The figures count as stale once a request for new ones has gone unanswered this long. */
const PATIENCE_MS = 3000;
const TIMEOUT_MS = 30_000;

/** @type {[path: string, title: string, view: View][]} */
const PAGES = [
  ["", "Overview", overview],
  ["search", "Search", search],
  ["trace", "Trace", trace],
  ["dead-letters", "Dead letters", deadLetters],
  ["filter", "Filters", filter],
  ["services", "Services", services],
  ["resource", "Resource", resource],
];

const find = (/** @type {string} */ selector) =>
  /** @type {HTMLElement} */ (document.querySelector(selector));
const namespaces = /** @type {HTMLSelectElement} */ (find("#namespace"));

takeToken();
let { namespace } = current();
let pulse = new Pulse();
/** @type {ReturnType<View> | undefined} */
let page;

/** @type {(...content: Child[]) => void} */
const replacePage = (...content) =>
  find("main").replaceChildren(...content.flatMap((child) => child || []));

function open() {
  const { page: path, subject, params } = current();
  const [own, title, view] = PAGES.find(([known]) => known === path) ?? PAGES[0];
  document.title = `${own === "resource" ? subject : title} · Leat`;
  show(
    find("nav"),
    ...PAGES.filter(([path]) => path !== "resource").map(([path, title]) =>
      h("a", { href: addressOf(path), "aria-current": path === own && "page" }, title),
    ),
  );
  find(".brand").setAttribute("href", addressOf(""));
  const names = [...new Set([...pulse.graph.namespaces, namespace])].sort();
  show(namespaces, ...names.map((name) => h("option", {}, name)));
  namespaces.value = namespace;
  // Nothing is shown of a namespace until the server has answered for it.
  page = pulse.latest ? view({ namespace, subject, params, pulse }) : undefined;
  replacePage(...(page?.content ?? [empty("Waiting for the server")]));
  page?.refresh?.();
}

/** @param {string} [cause] */
function markStale(cause) {
  const last = pulse.latest?.at;
  const since = last ? `These figures are from ${new Date(last).toLocaleTimeString()}. ` : "";
  document.body.classList.toggle("stale", Boolean(cause));
  show(
    find("#connection"),
    cause ? badge("stale", "bad") : badge("live", "good"),
    isReadOnly() && badge("read-only", "dim"),
  );
  show(find("#notice"), cause && `${since}${cause}. See that the server runs, and read its log.`);
}

async function poll() {
  const asked = pulse;
  const impatience = setTimeout(() => markStale("The server does not answer"), PATIENCE_MS);
  try {
    const { result } = await call(
      "graph",
      { namespace },
      undefined,
      AbortSignal.timeout(TIMEOUT_MS),
    );
    if (asked !== pulse) return;
    pulse.note(result);
    markStale();
    if (!page) return open();
    show(
      namespaces,
      ...[...new Set([...result.namespaces, namespace])]
        .sort()
        .map((name) => h("option", {}, name)),
    );
    if (document.activeElement !== namespaces) namespaces.value = namespace;
    page.refresh?.();
  } catch (error) {
    if (!(error instanceof SignedOut))
      return markStale(`No new ones came (${/** @type {Error} */ (error).message})`);
    markStale();
    show(find("#connection"), badge("signed out", "bad"));
    if (page || !find("main").querySelector("#sign-in")) {
      page = undefined;
      replacePage(
        h(
          "div",
          { id: "sign-in" },
          empty("Sign in", "Run ", code("leat console"), " and open the link that it prints."),
        ),
      );
    }
  } finally {
    clearTimeout(impatience);
  }
}

addEventListener("hashchange", () => {
  takeToken();
  if (current().namespace !== namespace) {
    const known = pulse.graph.namespaces;
    [namespace, pulse] = [current().namespace, new Pulse()];
    pulse.graph.namespaces = known;
  }
  open();
  if (!page) poll();
  find("main").focus();
});
namespaces.addEventListener("change", () => {
  const { page } = current();
  location.hash = addressOf(page === "resource" ? "" : page, "", { ns: namespaces.value });
});

const root = document.documentElement.dataset;
root.theme = localStorage.getItem("leat-theme") ?? "";
find("#theme").addEventListener("click", () => {
  const isDark = root.theme
    ? root.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("leat-theme", (root.theme = isDark ? "light" : "dark"));
});

open();
for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
