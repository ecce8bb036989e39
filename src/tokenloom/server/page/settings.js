// The mode, the system message and the sampling controls.

import { byId, element } from "./dom.js";

// Presence and frequency penalties are left out: they would forget the part of a reply that is sent back as a prompt.
// A slider is [least, most, step]. The box beside it takes any value that the server does.
const CONTROLS = [
  { name: "temperature", label: "Temperature", value: 1, slider: [0, 2, 0.05] },
  { name: "top_k", label: "Top-k", value: 0, step: 1, slider: [0, 100, 1] },
  { name: "top_p", label: "Top-p", value: 1, max: 1, slider: [0, 1, 0.01] },
  { name: "min_p", label: "Min-p", value: 0, max: 1, slider: [0, 1, 0.01] },
  { name: "repetition_penalty", label: "Repetition penalty", value: 1, min: 0.01, slider: [1, 2, 0.01] },
  { name: "max_tokens", label: "Most new tokens", value: 512, min: 1, step: 1, placeholder: "no limit" },
  { name: "seed", label: "Seed", value: "", step: 1, max: Number.MAX_SAFE_INTEGER, placeholder: "random" },
];

const form = byId("settings");
const toggle = byId("show-settings");

function control({ name, label, slider, ...properties }) {
  const box = element("input", { id: name, type: "number", min: 0, step: "any", ...properties });
  const row = element("div", { className: "control" }, element("label", { htmlFor: name }, label), box);
  if (slider) {
    const [min, max, step] = slider;
    const pointerOnly = { tabIndex: -1, ariaHidden: "true" };
    const range = element("input", { type: "range", min, max, step, value: box.value, ...pointerOnly });
    range.oninput = () => (box.value = range.value);
    box.oninput = () => (range.value = box.value);
    row.append(range);
  }
  return row;
}

export function show(open) {
  toggle.ariaExpanded = String(open);
  form.classList.toggle("open", open);
}

export function build(onModeChange) {
  byId("sampling").append(...CONTROLS.map(control));
  byId("modes").onchange = onModeChange;
  toggle.onclick = () => show(toggle.ariaExpanded === "false");
  form.onsubmit = (event) => event.preventDefault();
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || toggle.ariaExpanded === "false") return;
    event.stopPropagation();
    show(false);
    toggle.focus();
  };
}

export function adopt(model) {
  for (const { name } of CONTROLS) {
    byId(name).value = model.defaults?.[name] ?? byId(name).value;
    byId(name).oninput?.();
  }
  if (model.has_chat_template) return;
  const [chat, completion] = form.elements.mode;
  chat.disabled = completion.checked = true;
  byId("no-template").hidden = false;
}

export const mode = () => form.elements.mode.value;
export const systemMessage = () => byId("system").value;

/** The options that are set. A bad one is pointed out, and throws. */
export function sampling() {
  const bad = CONTROLS.find(({ name }) => !byId(name).checkValidity());
  if (bad) {
    show(true);
    byId(bad.name).focus();
    throw new Error(`${bad.label}: ${byId(bad.name).validationMessage}`);
  }
  const set = CONTROLS.filter(({ name }) => byId(name).value !== "");
  return Object.fromEntries(set.map(({ name }) => [name, byId(name).valueAsNumber]));
}
