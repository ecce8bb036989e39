// Small values that outlast a reload. They are written at once, so that the last key pressed is not lost.

import { showError } from "./activity.js";

/** Servers under different prefixes of one site keep their data apart. */
export const PLACE = `tokenloom:${location.pathname}`;

const OFF = `${PLACE}off`;
const FULL = "The browser’s storage is full, so your draft and settings may be lost when this tab reloads or closes.";
const values = {};
const shared = {}; // what this tab last gave to new tabs, or started with

function attempt(use) {
  try {
    return use();
  } catch {
    return null; // storage is blocked or full
  }
}

/** It is read each time, since another tab may have switched it. */
export const isKeeping = () => attempt(() => localStorage.getItem(OFF) === null) ?? false;

const read = (storage) => attempt(() => JSON.parse(window[storage].getItem(PLACE)));

function store(storage, all) {
  try {
    window[storage].setItem(PLACE, JSON.stringify(all));
    return true;
  } catch {
    showError(new Error(FULL));
    return false;
  }
}

/** A tab finds its own values after a reload, and a new tab finds the latest of each. */
function write(names = Object.keys(values)) {
  if (!isKeeping()) {
    for (const storage of ["sessionStorage", "localStorage"]) attempt(() => window[storage].removeItem(PLACE));
    return;
  }
  store("sessionStorage", values);
  const latest = read("localStorage");
  // An empty text clears only what this tab wrote.
  const own = names.filter((name) => values[name] !== "" || latest?.[name] === shared[name]);
  const changes = Object.fromEntries(own.map((name) => [name, values[name]]));
  if (store("localStorage", { ...latest, ...changes })) Object.assign(shared, changes);
}

export function setKeeping(keeping) {
  attempt(() => (keeping ? localStorage.removeItem(OFF) : localStorage.setItem(OFF, "")));
  write();
}

/** Calls `listener` when another tab switches keeping on or off. */
export function onKeepingChange(listener) {
  addEventListener("storage", ({ key }) => {
    if (key !== OFF) return;
    if (!isKeeping()) write();
    listener();
  });
}

export const recall = (name) => values[name];

export function remember(name, value) {
  values[name] = value;
  write([name]);
}

if (isKeeping()) Object.assign(shared, Object.assign(values, read("sessionStorage") ?? read("localStorage")));
