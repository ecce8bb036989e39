// Small values that outlast a reload. They are written at once, so that the last key pressed is not lost.

/** Servers under different prefixes of one site keep their data apart. */
export const PLACE = `tokenloom:${location.pathname}`;

const OFF = `${PLACE}off`;
const values = {};

function attempt(use) {
  try {
    return use();
  } catch {
    return null; // storage is blocked or full
  }
}

/** It is read each time, since another tab may have switched it. */
export const isKeeping = () => attempt(() => localStorage.getItem(OFF) === null) ?? false;

function write() {
  // A tab finds its own values after a reload, and a new tab finds the latest.
  for (const name of ["sessionStorage", "localStorage"]) {
    attempt(() => (isKeeping() ? window[name].setItem(PLACE, JSON.stringify(values)) : window[name].removeItem(PLACE)));
  }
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
  write();
}

if (isKeeping()) {
  Object.assign(values, attempt(() => JSON.parse(sessionStorage.getItem(PLACE) ?? localStorage.getItem(PLACE))));
}
