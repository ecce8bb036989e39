// The mode, the system message and the sampling controls.

import { byId, element } from "./dom.js";
import { recall, remember } from "./preferences.js";

// Presence and frequency penalties are left out: they would forget the part of a reply that is sent back as a prompt.
// A slider is [least, most, step]. The box beside it takes any value that the server does.
const CONTROLS = [
  { name: "temperature", label: "Temperature", usual: 1, slider: [0, 2, 0.05] },
  { name: "top_k", label: "Top-k", usual: 0, whole: true, slider: [0, 100, 1] },
  { name: "top_p", label: "Top-p", usual: 1, most: 1, slider: [0, 1, 0.01] },
  { name: "min_p", label: "Min-p", usual: 0, most: 1, slider: [0, 1, 0.01] },
  { name: "repetition_penalty", label: "Repetition penalty", usual: 1, least: 0.01, slider: [1, 2, 0.01] },
  { name: "max_tokens", label: "Most new tokens", usual: 512, least: 1, whole: true, placeholder: "no limit" },
  { name: "seed", label: "Seed", usual: "", whole: true, placeholder: "random" },
];

const form = byId("settings");
const toggle = byId("show-settings");
let typed = recall("sampling") ?? {}; // only what the user set, so that the rest follows the model
let defaults = {};

/** A number box would drop the comma of "0,5" in an English browser, so these are text boxes. */
const numberIn = (text) => (/^(\d+[.,]?\d*|[.,]\d+)$/.test(text) ? Number(text.replace(",", ".")) : NaN);
const textOf = ({ name }) => byId(name).value.trim();

function problemOf(control) {
  const { whole, least = 0, most = Number.MAX_SAFE_INTEGER } = control;
  const text = textOf(control);
  const isInRange = numberIn(text) >= least && numberIn(text) <= most;
  if (!text || (isInRange && !(whole && /\D/.test(text)))) return "";
  if (numberIn(text) > most) return `must be at most ${most}`;
  return `must be a ${whole ? "whole number in digits alone" : "number"}, ${least} or more`;
}

function showValue(control) {
  const box = byId(control.name);
  const value = String(typed[control.name] ?? defaults[control.name] ?? control.usual);
  if (box.value !== value) box.value = value;
  box.setCustomValidity(problemOf(control));
  if (control.slider && numberIn(textOf(control)) >= 0) box.nextSibling.value = numberIn(textOf(control));
}

function setTyped(values) {
  remember("sampling", (typed = values));
  showValues();
}

function showValues() {
  CONTROLS.forEach(showValue);
  byId("reset").hidden = !Object.keys(typed).length;
}

function row({ name, label, slider, whole, placeholder = "" }) {
  const oninput = ({ target }) => setTyped({ ...typed, [name]: target.value });
  const box = element("input", { id: name, inputMode: whole ? "numeric" : "decimal", placeholder, oninput });
  const made = element("div", { className: "control" }, element("label", { htmlFor: name }, label), box);
  if (slider) {
    const [min, max, step] = slider;
    made.append(element("input", { type: "range", min, max, step, oninput, tabIndex: -1, ariaHidden: "true" }));
  }
  return made;
}

export function show(open) {
  toggle.ariaExpanded = String(open);
  form.classList.toggle("open", open);
}

export function build({ onMode, onSystem }) {
  byId("sampling").append(...CONTROLS.map(row));
  showValues();
  byId("reset").onclick = () => setTyped({});
  byId("modes").onchange = () => onMode(form.elements.mode.value);
  byId("system").oninput = () => onSystem(byId("system").value);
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
  defaults = model.defaults ?? {};
  showValues();
  byId("no-template").hidden = model.has_chat_template !== false;
}

export function showConversation({ mode, isChat, system }) {
  form.elements.mode.value = mode;
  byId("system-field").hidden = !isChat;
  if (byId("system").value !== system) byId("system").value = system;
}

/** The options that are set. A bad one is pointed out, and throws. */
export function sampling() {
  const bad = CONTROLS.find(problemOf);
  if (bad) {
    show(true);
    byId(bad.name).focus();
    throw new Error(`${bad.label} ${problemOf(bad)}.`);
  }
  return Object.fromEntries(CONTROLS.filter(textOf).map((control) => [control.name, numberIn(textOf(control))]));
}
