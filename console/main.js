// Chooses the page, and keeps its figures fresh.

/** @import {Child} from "./dom.js" */
import { SignedOut, call, takeToken } from "./api.js";
import { badge, code, empty, h, show } from "./dom.js";
import { Pulse } from "./pulse.js";
import { deadLetters } from "./views/dead-letters.js";
import { filter } from "./views/filter.js";
import { overview } from "./views/overview.js";
import { services } from "./views/services.js";
import { trace } from "./views/trace.js";

/** @typedef {{namespace: string, subject: string, pulse: Pulse}} Context */
/** @typedef {(context: Context) => {content: Child[], refresh?: () => void}} View */

const POLL_INTERVAL_MS = 1500;
/** @type {[path: string, title: string, view: View][]} */
const PAGES = [
  ["", "Overview", overview],
  ["trace", "Trace", trace],
  ["dead-letters", "Dead letters", deadLetters],
  ["filter", "Filters", filter],
  ["services", "Services", services],
];

const find = (/** @type {string} */ selector) =>
  /** @type {HTMLElement} */ (document.querySelector(selector));
const namespaces = /** @type {HTMLSelectElement} */ (find("#namespace"));
let namespace = sessionStorage.getItem("leat-namespace") ?? "default";
let pulse = new Pulse();
/** @type {ReturnType<View> | undefined} */
let page;

function open() {
  const [, path, encoded = ""] = location.hash.split("/");
  // Unlike decodeURIComponent, this lets a stray % pass.
  const subject = new URLSearchParams(`s=${encoded}`).get("s") ?? "";
  const [own, title, view] = PAGES.find(([known]) => known === path) ?? PAGES[0];
  document.title = `${title} · Leat`;
  show(
    find("nav"),
    ...PAGES.map(([path, title]) =>
      h("a", { href: `#/${path}`, "aria-current": path === own && "page" }, title),
    ),
  );
  page = view({ namespace, subject, pulse });
  show(find("main"), ...page.content);
  page.refresh?.();
}

async function poll() {
  const asked = pulse;
  try {
    const { result } = await call("graph", { namespace });
    if (asked !== pulse) return;
    pulse.note(result);
    if ([...namespaces.options].map((option) => option.value).join() !== result.namespaces.join()) {
      show(
        namespaces,
        ...result.namespaces.map((/** @type {string} */ name) =>
          h("option", { selected: name === namespace }, name),
        ),
      );
    }
    if (find("#connection").textContent !== "live")
      show(find("#connection"), badge("live", "good"));
    if (page) page.refresh?.();
    else open();
  } catch (error) {
    show(
      find("#connection"),
      badge(error instanceof SignedOut ? "signed out" : "no answer", "bad"),
    );
    if (error instanceof SignedOut) {
      page = undefined;
      show(
        find("main"),
        empty("Sign in", "Run ", code("leat console"), " and open the link that it prints."),
      );
    }
  }
}

addEventListener("hashchange", () => {
  takeToken();
  if (page) open();
  find("main").focus();
});
namespaces.addEventListener("change", () => {
  [namespace, pulse, page] = [namespaces.value, new Pulse(), undefined];
  sessionStorage.setItem("leat-namespace", namespace);
  poll();
});
const root = document.documentElement.dataset;
root.theme = localStorage.getItem("leat-theme") ?? "";
find("#theme").addEventListener("click", () => {
  const isDark = root.theme
    ? root.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("leat-theme", (root.theme = isDark ? "light" : "dark"));
});

takeToken();
for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
