// The API key: asking for it, and keeping it while the tab is open.

import { byId } from "./dom.js";
import { PLACE } from "./preferences.js";

const KEY = `${PLACE}api-key`;

let key = stored((storage) => storage.getItem(KEY));
let asking = null;

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // storage is blocked, so the key lasts until a reload
  }
}

function ask() {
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

export const askForKey = () => (asking ??= ask());
export const keyHeader = () => (key ? { Authorization: `Bearer ${key}` } : {});
