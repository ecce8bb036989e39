// The turns on the screen, the view that they are in, and keeping the newest text in sight.

import { byId, element } from "./dom.js";
import { Inspector } from "./inspector.js";
import * as models from "./models.js";
import { recall, remember } from "./preferences.js";
import { BANDS } from "./tokens.js";
import { TurnView } from "./turn.js";

const scroller = byId("transcript");
const views = new WeakMap();
let actions = null;
let shown = null;
let following = true;
let scrolledTo = 0;

export let inspector = null;
export const viewOf = (turn) => views.get(turn);

const isReading = () => document.body.dataset.view === "reading";

/** Shows what has changed in one turn. */
export function update(turn) {
  const view = viewOf(turn);
  view.update({ isReading: isReading(), model: models.current()?.id });
  view.showDropped(shown.before(turn).findLast(({ model }) => model), Boolean(shown.system.trim()));
}

export function show(conversation) {
  if (shown !== conversation) following = true;
  shown = conversation;
  for (const turn of shown.turns.filter((each) => !views.has(each))) {
    views.set(turn, new TurnView(turn, shown.isChat, actions));
    inspector.watch(viewOf(turn));
  }
  const roots = shown.turns.map((turn) => viewOf(turn).root);
  const list = byId("turns");
  for (const root of [...list.children]) if (!roots.includes(root)) root.remove();
  roots.forEach((root, at) => list.children[at] === root || list.insertBefore(root, list.children[at] ?? null));
  inspector.closeIfGone();
  shown.turns.forEach(update);
}

/** Keeps the newest text in view, unless the reader has scrolled up, is looking at a token or is editing. */
function follow() {
  if (following && !inspector.isOpen && !scroller.querySelector(".editor")) scroller.scrollTop = scroller.scrollHeight;
}

export function followAgain() {
  following = true;
  follow();
}

function setView(name) {
  document.body.dataset.view = byId("views").elements.view.value = name;
  inspector.close();
  shown?.turns.forEach(update);
}

function legendItem({ name, label }) {
  const sample = element("span", { className: "token" }, label);
  sample.dataset.band = name;
  return element("li", {}, sample);
}

/** `given` has the actions of a `TurnView`, and `choose(turn, index, candidate)`. */
export function build(given) {
  actions = given;
  inspector = new Inspector((view, ...choice) => actions.choose(view.turn, ...choice));
  byId("legend").append(...BANDS.map(legendItem));
  setView(recall("view") ?? "reading");
  byId("views").onchange = ({ target }) => {
    remember("view", target.value);
    setView(target.value);
  };
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 8) following = true;
    else if (scrollTop < scrolledTo) following = false;
    scrolledTo = scrollTop;
  };
  // What the reader unfolds opens where it is.
  scroller.addEventListener("click", ({ target }) => target.matches(".fold") && (following = false));
  new ResizeObserver(follow).observe(byId("turns"));
  new ResizeObserver(() => {
    follow();
    scroller.querySelector(".selected")?.scrollIntoView({ block: "nearest" });
  }).observe(scroller);
}
