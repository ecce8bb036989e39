// The server's endpoints, and the key that they may ask for.

import { byId } from "./dom.js";

const KEY = "tokenloom-api-key";
const CANDIDATES = 8;

let key = stored((storage) => storage.getItem(KEY));
let asking = null;

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // storage is blocked, so the key lasts until a reload
  }
}

function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-note").textContent = key ? "That key was refused. Try another." : "It is kept only while this tab is open.";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true })).then(() => {
    const typed = byId("key").value.trim();
    byId("key").value = "";
    asking = null;
    if (!dialog.returnValue) throw new Error("This server needs a key. Send again to enter it.");
    key = typed;
    stored((storage) => storage.setItem(KEY, key));
  });
}

const failsWith = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal })
    .catch(failsWith("The server cannot be reached. Check that it is running, and try again."));
  if (response.ok) return response;
  if (response.status === 401) {
    await (asking ??= askForKey());
    return request(path, body, signal);
  }
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
}

const json = async (...args) => (await request(...args)).json();

export const listModels = async () => (await json("v1/models")).data;

/** A model's sampling defaults and usable window are known only once a request has loaded it. */
export async function describeModel(listed) {
  if (listed.loaded) return listed;
  await detokenize(listed.id, []);
  return json(`v1/models/${encodeURIComponent(listed.id)}`);
}

export const tokenize = async (model, input, signal) => (await json("tokenize", { model, ...input }, signal)).tokens;
export const detokenize = async (model, tokens, signal) => (await json("detokenize", { model, tokens }, signal)).prompt;

/** Makes the server draw one given token, to learn the model's own probability for it and whether it ends a reply. */
export async function force(model, prompt, id, signal) {
  const only = { max_tokens: 1, temperature: 0, repetition_penalty: 1, logit_bias: { [id]: 100 } };
  const body = { model, prompt, ...only, logprobs: 0, return_tokens: true };
  const [{ tokens: [token], finish_reason }] = (await json("v1/completions", body, signal)).choices;
  if (token.id !== id) throw new Error("The model finds that token too unlikely to continue from.");
  return { token, ends: finish_reason === "stop" };
}

/** The chunks of a streamed completion. */
export async function* complete(options, signal) {
  const fixed = { stream: true, stream_options: { include_usage: true }, logprobs: CANDIDATES, return_tokens: true };
  const response = await request("v1/completions", { ...options, ...fixed }, signal);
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
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
