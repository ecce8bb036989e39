// The server's endpoints. Their paths are relative, so that a proxy may put the server under a prefix.

import { askForKey, keyHeader } from "./key.js";

const BUSY_MILLISECONDS = 1000;

const failsWith = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

const pause = (signal) =>
  new Promise((resolve, reject) => {
    setTimeout(resolve, BUSY_MILLISECONDS);
    signal?.addEventListener("abort", () => reject(signal.reason), { once: true });
  });

/** Asks for the key if the server wants one, unless `quiet`. While the server is full, calls `onBusy` and waits. */
async function request(path, body, { signal, headers, quiet, onBusy }) {
  for (;;) {
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      body: JSON.stringify(body),
      headers: { "Content-Type": "application/json", ...keyHeader(), ...headers },
      signal,
    }).catch(failsWith("The server cannot be reached. Check that it is running, and try again."));
    if (response.ok) return response;
    const answer = await response.json().catch(() => null);
    if (response.status === 401 && !quiet) {
      await askForKey();
    } else if (response.status === 429 && !quiet) {
      onBusy?.();
      await pause(signal);
    } else {
      throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
    }
  }
}

const json = async (...args) => (await request(...args)).json();

export const listModels = async (options) => (await json("v1/models", undefined, options)).data;

/** A model's sampling defaults and usable window are known only once a request has loaded it. */
export async function describeModel(listed, options) {
  if (listed.loaded) return listed;
  await json("detokenize", { model: listed.id, tokens: [] }, options);
  return (await listModels(options)).find(({ id }) => id === listed.id) ?? listed;
}

export const parseMarkdown = async (text) => (await json("page/markdown", { text }, { quiet: true })).elements;
export const openChat = (name, file, options) => json("page/open", { name, file }, options);

/** The events of a streamed reply. */
export async function* reply(body, options) {
  const response = await request("page/reply", body, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = "The connection broke before the reply ended.";
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failsWith(broken));
    if (done) throw new Error(broken);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
