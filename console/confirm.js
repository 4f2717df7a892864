import { h } from "./dom.js";

/**
 * Asks before an action that cannot be undone. The focus starts on Cancel.
 * @param {string} question
 * @param {string} verb
 * @returns {Promise<boolean>}
 */
export function confirmed(question, verb) {
  if (document.querySelector("dialog")) return Promise.resolve(false);
  const choices = h(
    "form",
    { method: "dialog", class: "row" },
    h("button", {}, "Cancel"),
    h("button", { id: "confirm", class: "primary", value: "yes" }, verb),
  );
  const dialog = h(
    "dialog",
    { class: "card", "aria-label": question },
    h("h2", {}, question),
    choices,
  );
  document.body.append(dialog);
  dialog.showModal();
  // The question is about the page that has asked it.
  const cancel = () => dialog.close();
  addEventListener("hashchange", cancel);
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      removeEventListener("hashchange", cancel);
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}
