// Conversations and attached pictures, in the browser's IndexedDB.
//
// A turn holds every token's candidates and is large, so each is a record of its own, written only while it changes.

import { newId } from "./conversation.js";
import { isKeeping, PLACE } from "./preferences.js";

const STORES = ["conversations", "turns", "draft"];

let opened = null;
let queue = Promise.resolve();

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

function open() {
  const request = indexedDB.open(PLACE, 1);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  return result(request);
}

async function transact(work) {
  const transaction = (await (opened ??= open())).transaction(STORES, "readwrite");
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  return (await Promise.all([work(stores), ended]))[0];
}

/** Runs `job` after all earlier ones, so that each sees what the last one left. */
function inTurn(job) {
  const done = queue.then(job);
  queue = done.catch(() => {});
  return done;
}

const ifKeeping = (work) => inTurn(() => (isKeeping() ? transact(work) : undefined));
const turnsOf = (id) => IDBKeyRange.bound([id], [id, []]);

/** Each conversation's { id, title, updated, turns }, where the turns are ids. */
export const list = async () => (await ifKeeping(({ conversations }) => result(conversations.getAll()))) ?? [];

export const load = (id) =>
  ifKeeping(async ({ conversations, turns }) => {
    const stored = await result(conversations.get(id));
    return stored && { ...stored, turns: await Promise.all(stored.turns.map((each) => result(turns.get([id, each])))) };
  });

async function write(conversation, { conversations, turns }) {
  let stored = await result(conversations.get(conversation.id));
  if (stored && stored.revision !== conversation.revision) {
    [conversation.id, stored] = [newId(), undefined]; // another tab has changed it, and both are kept
  }
  const { id, mode, system, systemAt, title, updated } = conversation;
  const kept = conversation.replaced ?? conversation.turns;
  const ids = kept.map((turn) => turn.id);
  for (const old of stored?.turns ?? []) if (!ids.includes(old)) turns.delete([id, old]);
  for (const turn of kept) if (!stored?.finished.includes(turn.id)) turns.put(turn, [id, turn.id]);
  const finished = kept.filter((turn) => turn.ending).map((turn) => turn.id);
  const revision = newId();
  const record = { id, mode, system, systemAt, title, updated, revision, turns: ids, finished };
  if (ids.length) conversations.put(record, id);
  else conversations.delete(id);
  return revision;
}

export const save = (conversation) =>
  inTurn(async () => {
    if (isKeeping()) conversation.revision = await transact((stores) => write(conversation, stores));
  });

export const remove = (id) =>
  ifKeeping(({ conversations, turns }) => {
    conversations.delete(id);
    turns.delete(turnsOf(id));
  });

export const erase = () => inTurn(() => transact((stores) => Object.values(stores).forEach((store) => store.clear())));

export const loadPictures = async () => (await ifKeeping(({ draft }) => result(draft.get("pictures")))) ?? [];
export const savePictures = (pictures) => ifKeeping(({ draft }) => void draft.put(pictures, "pictures"));
