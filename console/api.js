// Calls the server's operations. See docs/operating.md.

/** @typedef {Record<string, any>} Json */

import { addressOf } from "./address.js";

const TOKEN = "leat-token";
const READ_ONLY = "leat-read-only";

export class SignedOut extends Error {}

/** Moves the token out of the address, so that it stays in no history. */
export function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1));
  const token = given.get("token");
  if (!token) return;
  localStorage.setItem(TOKEN, token);
  localStorage.setItem(READ_ONLY, String(given.has("read-only")));
  history.replaceState(null, "", addressOf("", "", { ns: given.get("ns") ?? "default" }));
}

/** This only decides what is offered. The server judges each request by its token. */
export const isReadOnly = () => localStorage.getItem(READ_ONLY) === "true";

/**
 * @param {string} operation
 * @param {Json | string} request
 * @param {AbortSignal} [signal]
 */
async function post(operation, request, signal) {
  const response = await fetch(`leat/v1/${operation}`, {
    method: "POST",
    signal,
    headers: { authorization: `Bearer ${localStorage.getItem(TOKEN)}` },
    body: typeof request === "string" ? request : JSON.stringify(request),
  });
  if (!response.ok || !response.body) {
    const message = await response.json().then(
      (status) => status.message,
      () => response.statusText,
    );
    throw response.status === 401 ? new SignedOut(message) : new Error(message);
  }
  return lines(response.body);
}

/**
 * Returns once a job has begun, and frees the connection, of which a browser has few.
 * @param {string} operation
 * @param {Json} request
 */
export async function start(operation, request) {
  const connection = new AbortController();
  const { value } = await (
    await post(operation, { ...request, detach: true }, connection.signal)
  ).next();
  connection.abort();
  const { error } = JSON.parse(value ?? '{"error": "the server has gone before it had begun"}');
  if (error) throw new Error(error);
}

/**
 * @param {string} operation
 * @param {Json | string} request
 * @param {(done: number, total: number) => void} [onProgress]
 * @param {AbortSignal} [signal]
 * @returns {Promise<{items: Json[], result: Json}>}
 */
export async function call(operation, request, onProgress, signal) {
  const items = [];
  for await (const line of await post(operation, request, signal)) {
    const { item, progress, result, error } = JSON.parse(line);
    if (error) throw new Error(error);
    if (result) return { items, result };
    if (item) items.push(item);
    if (progress) onProgress?.(progress.done, progress.total);
  }
  throw new Error("the server has gone before it was done");
}

/**
 * @param {ReadableStream<BufferSource>} body
 * @returns {AsyncGenerator<string>}
 */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const parts = (rest + chunk.value).split("\n");
    rest = parts.pop() ?? "";
    yield* parts;
  }
}
