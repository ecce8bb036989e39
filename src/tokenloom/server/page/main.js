// The conversation: sending, stopping, retrying, branching and undoing.

import * as api from "./api.js";
import { announce, byId, element } from "./dom.js";
import { Inspector } from "./inspector.js";
import * as settings from "./settings.js";
import { BANDS } from "./tokens.js";
import { Turn } from "./turn.js";

const MOST_UNDOS = 30;

// For each mode, every version of its list of turns, the current one last.
const versions = { chat: [[]], completion: [[]] };
const inspector = new Inspector(choose);
const box = byId("prompt");
const transcript = byId("transcript");
let model = null;
let shownMode = "chat";
let queue = Promise.resolve();
let controller = null;
let following = true;
let scrolledTo = 0;
let frame = 0;

const turns = () => versions[shownMode].at(-1);

function render() {
  const isChat = shownMode === "chat";
  const wanted = turns().map((turn) => turn.root);
  inspector.close();
  for (const root of [...byId("turns").children]) if (!wanted.includes(root)) root.remove();
  byId("turns").append(...wanted.filter((root) => !root.isConnected));
  byId("undo").ariaDisabled = String(versions[shownMode].length === 1);
  byId("clear").ariaDisabled = String(!wanted.length);
  byId("system-field").hidden = !isChat;
  byId("prompt-label").textContent = box.placeholder = isChat ? "Message" : "Text to continue";
}

function commit(list) {
  versions[shownMode] = [...versions[shownMode].slice(-MOST_UNDOS), list];
  render();
}

function undo() {
  if (versions[shownMode].length > 1) versions[shownMode].pop();
  render();
}

function showMode() {
  shownMode = settings.mode();
  render();
}

/** Keeps the newest text in view, unless the reader has scrolled up or is looking at a token. */
function follow() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    if (following && !inspector.isOpen) transcript.scrollTop = transcript.scrollHeight;
  });
}

/** Stops whatever is running, then runs `action(signal)` and shows its error. */
function act(action) {
  controller?.abort();
  const own = (controller = new AbortController());
  queue = queue.then(async () => {
    byId("error").textContent = "";
    try {
      await action(own.signal);
    } catch (error) {
      if (error.name !== "AbortError") byId("error").textContent = error.message;
    }
    if (controller === own) controller = null;
    showBusy(false);
  });
}

function showBusy(busy) {
  byId("send").textContent = busy ? "Stop" : "Send";
  byId("send").classList.toggle("busy", busy);
}

const isBusy = () => byId("send").classList.contains("busy");

async function connect() {
  if (model) return;
  const listed = (await api.listModels()).filter(({ capabilities }) => capabilities.includes("completion"));
  if (!listed.length) throw new Error("This server's models embed or rerank, and none can chat.");
  const named = new URLSearchParams(location.search).get("model");
  const chosen = listed.find(({ id }) => id === named) ?? listed.find(({ loaded }) => loaded) ?? listed[0];
  byId("model").title = chosen.id;
  byId("model").replaceChildren(listed.length > 1 ? modelMenu(listed, chosen) : chosen.id);
  model = await api.describeModel(chosen);
  settings.adopt(model);
  showMode();
}

/** A conversation is held as one model's tokens, so another model starts a new one. */
function modelMenu(listed, chosen) {
  const options = listed.map(({ id }) => new Option(id, id, false, id === chosen.id));
  const menu = element("select", { ariaLabel: "Model" }, ...options);
  menu.onchange = () => {
    if (turns().length && !confirm(`Start a new conversation with ${menu.value}?`)) menu.value = chosen.id;
    else location.search = new URLSearchParams({ model: menu.value });
  };
  return menu;
}

/** Shows `turn` after the `earlier` ones. */
function open(earlier, turn) {
  inspector.watch(turn);
  turn.root.querySelector(".retry").onclick = () => again(turn, 0);
  turn.root.querySelector(".continue").onclick = () => again(turn, turn.reply.tokens.length);
  commit([...earlier, turn]);
  following = true;
  follow();
}

/** Streams the rest of the last turn. If that fails with nothing gained, what was there before comes back. */
async function generate(turn, options, signal) {
  const prompt = turn.ids();
  const room = Math.max(model.context_length - prompt.length, 1);
  const request = { ...options, model: model.id, prompt, max_tokens: Math.min(options.max_tokens ?? room, room) };
  showBusy(true);
  try {
    for await (const chunk of api.complete(request, signal)) {
      turn.take(chunk);
      follow();
    }
  } catch (error) {
    if (signal.aborted) return;
    if (!turn.received) undo();
    throw error;
  } finally {
    turn.finish(signal.aborted ? "stopped" : "failed");
    follow();
    if (turn.root.isConnected) announce(`${turn.reply.root.textContent} (${turn.summary})`);
  }
}

async function messages(text, signal) {
  const system = settings.systemMessage();
  const answers = await Promise.all(turns().map((turn) => api.detokenize(model.id, turn.answerIds, signal)));
  return [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...turns().flatMap((turn, i) => [
      { role: "user", content: turn.prompt.text },
      { role: "assistant", content: answers[i] },
    ]),
    { role: "user", content: text },
  ];
}

async function send(signal) {
  await connect();
  const [text, isChat] = [box.value, shownMode === "chat"];
  if (!(isChat ? text.trim() : text)) return;
  const options = settings.sampling();
  settings.show(false);
  showBusy(true);
  announce("Generating.");
  let turn = null;
  if (isChat) box.value = "";
  try {
    const input = isChat ? { messages: await messages(text, signal) } : { prompt: text };
    const ids = await api.tokenize(model.id, input, signal);
    turn = new Turn({ text, ids, isChat });
    open(isChat ? turns() : [], turn);
    await generate(turn, options, signal);
  } finally {
    if (isChat && !turns().includes(turn)) box.value = box.value ? `${text}\n${box.value}` : text;
  }
}

/** Puts a turn that starts with `tokens` in the place of `old` and those after it. */
function branch(old, tokens) {
  const turn = new Turn(old.prompt, tokens);
  open(turns().slice(0, turns().indexOf(old)), turn);
  turn.reply.root.focus({ preventScroll: true });
  return turn;
}

function again(old, kept) {
  act(async (signal) => {
    if (!turns().includes(old)) return;
    const options = settings.sampling();
    announce("Generating.");
    await generate(branch(old, old.reply.tokens.slice(0, kept)), options, signal);
  });
}

function choose(old, index, candidate) {
  act(async (signal) => {
    if (!turns().includes(old)) return;
    const options = settings.sampling();
    const { top, sampled_from } = old.reply.tokens[index];
    showBusy(true);
    const { token, ends } = await api.force(model.id, old.ids(index), candidate.id, signal);
    const turn = branch(old, [...old.reply.tokens.slice(0, index), { ...token, top, sampled_from, chosen: true }]);
    inspector.select(turn, index);
    if (ends) turn.finish("stop");
    else await generate(turn, options, signal);
  });
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (isBusy()) controller.abort();
  else act(send);
};
box.onkeydown = (event) => {
  const isTouch = matchMedia("(pointer: coarse)").matches; // its keyboard has no Shift+Enter
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || (isTouch && !event.ctrlKey)) return;
  event.preventDefault();
  if (!isBusy()) act(send);
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || byId("key-dialog").open) return;
  if (isBusy()) controller.abort();
  else inspector.close();
};
transcript.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < scrolledTo) following = false;
  scrolledTo = scrollTop;
};
byId("undo").onclick = () => act(undo);
byId("clear").onclick = () => {
  act(() => turns().length && commit([]));
  box.focus();
};

byId("legend").append(
  ...BANDS.map(({ name, label }) => {
    const sample = element("span", { className: "token" }, label);
    sample.dataset.band = name;
    return element("li", {}, sample);
  }),
);
settings.build(() => act(showMode));
act(connect);
