// One action runs at a time. This shows that it does, and what went wrong.

import { byId } from "./dom.js";

let queue = Promise.resolve();
let controller = null;

export const isBusy = () => byId("send").classList.contains("busy");
export const stop = () => controller?.abort();

export function showBusy(busy) {
  byId("send").textContent = busy ? "Stop" : "Send";
  byId("send").classList.toggle("busy", busy);
}

export function showError(error) {
  if (error.name !== "AbortError") byId("error").textContent = error.message;
}

/** Says something that is no failure, until the next action. */
export function notify(text) {
  byId("notice").textContent = text;
}

/** Stops whatever is running, then runs `action(signal)` and shows its error. */
export function act(action) {
  stop();
  const own = (controller = new AbortController());
  queue = queue.then(async () => {
    byId("error").textContent = byId("notice").textContent = "";
    try {
      await action(own.signal);
    } catch (error) {
      showError(error);
    }
    if (controller === own) controller = null;
    showBusy(false);
  });
}
