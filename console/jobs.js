// The redrives and replays. They run on the server, so they go on when the page is closed.

/** @import {Json} from "./api.js" */
import { call, isReadOnly } from "./api.js";
import { age, badge, card, exact, failure, h, table } from "./dom.js";

const MOST_ENDED = 5;

/** @type {(job: Json) => HTMLElement} */
function cancelButton({ namespace, subscriber, job }) {
  // A job that has ended meanwhile needs no word, and one that goes on stays in the list.
  const onclick = () => call("cancel", { namespace, subscriber, job }).catch(() => {});
  return h("button", { class: "cancel", disabled: isReadOnly(), onclick }, "Cancel");
}

/** @type {(jobs: Json[]) => HTMLElement | false} */
export function jobsCard(jobs) {
  const shown = jobs.slice(0, jobs.filter((job) => job.state === "running").length + MOST_ENDED);
  const rows = shown.map((job) => [
    `${job.job} of ${job.subscriber}`,
    badge(
      job.state,
      job.state === "running" ? "accent" : job.state === "done" && !job.failed ? "good" : "warn",
    ),
    `Delivered ${exact(job.delivered)} of ${exact(job.selected)}${job.state === "running" ? " so far" : ""}${job.failed ? `; ${exact(job.failed)} failed` : ""}`,
    age(job.startedAt),
    job.state === "running"
      ? cancelButton(job)
      : job.state === "failed"
        ? job.error
        : job.lastFailure && failure(job.lastFailure),
  ]);
  return (
    rows.length > 0 &&
    card(
      "Jobs",
      table(
        ["Job", "State", "Progress", "Age", "Note"],
        rows,
        shown.map((job) => job.subscriber + job.startedAt),
      ),
    )
  );
}
