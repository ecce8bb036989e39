// The conversation that is open, and those that this tab or the browser holds.

import { showError } from "./activity.js";
import * as composer from "./composer.js";
import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { byId } from "./dom.js";
import * as models from "./models.js";
import { recall, remember } from "./preferences.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";

const held = new Set(); // those opened in this tab, with their earlier versions, whether or not the browser keeps them
const latest = {}; // for each mode

export let current = new Conversation({ mode: recall("mode") ?? "chat", system: recall("system") ?? "" });

export function render() {
  transcript.show(current);
  settings.showConversation(current);
  composer.adapt({ isChat: current.isChat, readsPictures: models.current()?.capabilities.includes("vision") });
  byId("undo").ariaDisabled = String(!current.canUndo);
  byId("clear").ariaDisabled = String(!current.turns.length);
}

function rememberCurrent() {
  for (const name of ["id", "mode", "system"]) remember(name, current[name]);
}

export async function save(conversation = current) {
  try {
    await database.save(conversation);
  } catch (error) {
    showError(new Error(`The browser did not keep this conversation (${error?.name}). Save it, or delete others.`));
  }
  if (recall("id") !== current.id) rememberCurrent(); // saving can give it a new id
}

export const saveAll = () => Promise.all([...held].map((each) => save(each)));

export function open(conversation) {
  held.add((current = latest[conversation.mode] = conversation));
  rememberCurrent();
  render();
}

export const startNew = (mode = current.mode) => open(new Conversation({ mode, system: current.system }));
export const setMode = (mode) => (latest[mode] ? open(latest[mode]) : startNew(mode));

export function setSystem(text) {
  remember("system", (current.system = text));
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
  const found = recall("id") && (await find(recall("id")).catch(showError));
  if (found) found.system = current.system; // its last keys may not have reached the database
  open(found || current);
}

/** Every conversation that has a turn, the latest first. */
export async function list() {
  const stored = await database.list().catch(() => []);
  const all = new Map([...held, ...stored].map((each) => [each.id, each]));
  return [...all.values()].filter(({ turns }) => turns.length).sort((a, b) => b.updated - a.updated);
}

export async function remove(id) {
  for (const each of [...held].filter((conversation) => conversation.id === id)) {
    held.delete(each);
    if (latest[each.mode] === each) delete latest[each.mode];
  }
  if (current.id === id) startNew();
  await database.remove(id);
}

/** Erases what the browser keeps. Only the open conversation stays, until the tab closes. */
export async function forgetOthers() {
  held.clear();
  for (const mode in latest) delete latest[mode];
  open(current);
  await database.erase();
}
