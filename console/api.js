// Calls the server's operations. See docs/operating.md.

/** @typedef {Record<string, any>} Json */

const TOKEN = "leat-token";

export class SignedOut extends Error {}

/** Moves the token out of the address, so that it stays in no history. */
export function takeToken() {
  const token = /^#token=(\w+)$/.exec(location.hash)?.[1];
  if (token) {
    sessionStorage.setItem(TOKEN, token);
    history.replaceState(null, "", "#/");
  }
}

/**
 * @param {string} operation
 * @param {Json | string} request
 * @param {(done: number, total: number) => void} [onProgress]
 * @returns {Promise<{items: Json[], result: Json}>}
 */
export async function call(operation, request, onProgress) {
  const response = await fetch(`leat/v1/${operation}`, {
    method: "POST",
    headers: { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` },
    body: typeof request === "string" ? request : JSON.stringify(request),
  });
  if (!response.ok || !response.body) {
    const message = await response.json().then(
      (status) => status.message,
      () => response.statusText,
    );
    throw response.status === 401 ? new SignedOut(message) : new Error(message);
  }
  const items = [];
  for await (const line of lines(response.body)) {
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
