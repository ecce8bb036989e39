// Elements are made only here or from templates, and strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, properties) => element("button", { type: "button", ...properties }, label);

export function announce(text) {
  byId("status").textContent = text;
}

export const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;

/** Whether a key in a text box is the one that sends. A touch keyboard has no Shift+Enter, so there Enter is not. */
export function isSendKey(event) {
  const isTouch = matchMedia("(pointer: coarse)").matches;
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && (!isTouch || event.ctrlKey);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
