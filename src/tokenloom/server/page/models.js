// Which model is in use. The server is asked before every reply, since it may have been restarted with others.

import { notify } from "./activity.js";
import * as api from "./api.js";
import { byId, counted, element } from "./dom.js";
import { recall, remember } from "./preferences.js";

let model = null;
let wanted = new URLSearchParams(location.search).get("model");
let shown = "";
let handlers = null;

export const current = () => model;
export const lastName = () => recall("model")?.id;

/** `onChoose()` is called when the user picks a model, and `onChange(model)` once it is described. */
export function build(given) {
  handlers = given;
}

function showMenu(listed, chosen) {
  const names = listed.map(({ id }) => id);
  if (shown !== (shown = JSON.stringify(names))) {
    const menu = element("select", { ariaLabel: "Model" }, ...names.map((name) => new Option(name, name)));
    menu.onchange = () => {
      wanted = menu.value;
      history.replaceState(null, "", location.pathname);
      handlers.onChoose();
    };
    byId("model").replaceChildren(names.length > 1 ? menu : chosen.id);
  }
  byId("model").title = chosen.id;
  if (names.length > 1) byId("model").firstChild.value = chosen.id;
}

/** What has changed since the model `before`, other than by the user's choice. */
function news(before, now) {
  if (before.id !== now.id) return now.id === wanted ? "" : `The server now has ${now.id} in place of ${before.id}.`;
  if (before.created !== now.created) return `The server now has other files for ${now.id}.`;
  if (before.context_length === now.context_length) return "";
  return `The context window is now ${counted(now.context_length, "token")}.`;
}

export async function refresh(options) {
  const listed = (await api.listModels(options)).filter(({ capabilities }) => capabilities.includes("completion"));
  if (!listed.length) throw new Error("This server's models embed or rerank, and none can chat.");
  const before = model ?? recall("model");
  const named = (name) => listed.find(({ id }) => id === name);
  const chosen = named(wanted) ?? named(before?.id) ?? listed.find(({ loaded }) => loaded) ?? listed[0];
  showMenu(listed, chosen);
  model = await api.describeModel(chosen, options);
  const { id, created, context_length } = model;
  remember("model", { id, created, context_length });
  if (before && news(before, model)) notify(news(before, model));
  handlers.onChange(model);
  return model;
}
