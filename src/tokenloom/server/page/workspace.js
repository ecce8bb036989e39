// The conversation that is open, and those that this tab or the browser holds.

import { showError } from "./activity.js";
import * as composer from "./composer.js";
import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { byId } from "./dom.js";
import * as models from "./models.js";
import { PLACE, recall, remember } from "./preferences.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";

const held = new Set(); // those opened in this tab, with their earlier versions, whether or not the browser keeps them
const latest = {}; // for each mode
const copies = new WeakMap(); // from a version's turns to the conversation that was made to keep them
const deletions = new BroadcastChannel(`${PLACE}deleted`);

export let current = new Conversation({ mode: "chat", system: "", ...recall("open"), id: undefined });

export function render() {
  transcript.show(current);
  settings.showConversation(current);
  composer.adapt({ isChat: current.isChat, readsPictures: models.current()?.capabilities.includes("vision") });
  byId("undo").ariaDisabled = String(!current.canUndo);
  byId("clear").ariaDisabled = String(!current.turns.length);
}

function rememberCurrent() {
  const { id, mode, system, systemAt } = current;
  remember("open", { id, mode, system, systemAt });
}

export async function save(conversation = current) {
  try {
    await database.save(conversation);
  } catch (error) {
    showError(new Error(`The browser did not keep this conversation (${error?.name}). Save it, or delete others.`));
  }
  if (recall("open")?.id !== current.id) rememberCurrent(); // saving can give it a new id
}

export const saveAll = () => Promise.all([...held].map((each) => save(each)));

/** Keeps an earlier version of a conversation as one of its own. */
export function setAside({ mode, system, turns, updated }) {
  const copy = new Conversation({ mode, system, turns, updated });
  held.add(copy);
  copies.set(turns, copy);
  return save(copy);
}

/** Deletes the copy of a version that Undo has brought back, unless that copy has changed since. */
export async function dropCopy() {
  const { turns, system, id } = current;
  const copy = copies.get(turns);
  if (copy?.turns !== turns || copy.system !== system || (await find(copy.id)) !== copy) return;
  const stored = await database.load(id);
  if (copy.revision && stored?.turns.at(-1).id !== turns.at(-1).id) return; // the browser has only the copy
  await remove(copy.id);
}

export function open(conversation) {
  held.add((current = latest[conversation.mode] = conversation));
  rememberCurrent();
  render();
}

export const startNew = (mode = current.mode) => open(new Conversation({ mode, system: current.system }));
export const setMode = (mode) => (latest[mode] ? open(latest[mode]) : startNew(mode));

export function setSystem(text) {
  [current.system, current.systemAt] = [text, Date.now()];
  rememberCurrent();
  if (current.turns.length) save();
}

/** A conversation by its id, if it still exists. A reply that was being written when its tab closed has ended. */
export async function find(id) {
  const own = [...held].find((each) => each.id === id);
  const stored = await database.load(id);
  if (!stored || stored.revision === own?.revision) return own;
  for (const turn of stored.turns) turn.ending ??= "failed";
  const found = new Conversation(stored);
  if (own !== current) held.delete(own);
  return found;
}

/** Opens what was open before the reload. */
export async function restore() {
  const id = recall("open")?.id;
  const found = id && (await find(id).catch(showError));
  // The last keys typed here may not have reached the database, but another tab may have typed later.
  const { system, systemAt } = current;
  if (found && systemAt > found.systemAt) Object.assign(found, { system, systemAt });
  open(found || current);
}

/** Every conversation that has a turn, the latest first. */
export async function list() {
  const stored = await database.list().catch(() => []);
  const all = new Map([...held, ...stored].map((each) => [each.id, each]));
  return [...all.values()].filter(({ turns }) => turns.length).sort((a, b) => b.updated - a.updated);
}

/** Deletes a conversation here and in every other tab. */
export async function remove(id) {
  await discard(id);
  deletions.postMessage(id);
}

/** Calls `listener(id)` when another tab deletes a conversation. */
export const onRemoved = (listener) => deletions.addEventListener("message", ({ data }) => listener(data));

/** Deletes this tab's hold on a conversation, and whatever has been saved of it. */
export async function discard(id) {
  for (const each of [...held].filter((conversation) => conversation.id === id)) {
    held.delete(each);
    if (latest[each.mode] === each) delete latest[each.mode];
  }
  if (current.id === id) startNew();
  await database.remove(id);
}

export function releaseOthers() {
  held.clear();
  for (const mode in latest) delete latest[mode];
  open(current);
}

/** Erases what the browser keeps. Only the open conversation stays, until the tab closes. */
export async function forgetOthers() {
  releaseOthers();
  await database.erase();
}
