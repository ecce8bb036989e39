// Connects the page's parts, and brings back what was open.

import * as actions from "./actions.js";
import { act, isBusy, notify, stop } from "./activity.js";
import { ignoreSecondClicks } from "./clicks.js";
import * as composer from "./composer.js";
import { byId } from "./dom.js";
import * as library from "./library.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";
import * as workspace from "./workspace.js";

/** A model with no chat template is for completing text, so that is the mode that it starts in. */
async function connect(signal) {
  const known = models.lastName();
  const model = await models.refresh({ signal, onBusy: () => notify("Waiting: the server is busy.") });
  const isBase = model.has_chat_template === false;
  if (isBase && model.id !== known && !workspace.current.turns.length) workspace.setMode("completion");
}

ignoreSecondClicks();
transcript.build(actions);
composer.build(actions.send);
library.build();
settings.build({ onMode: (mode) => act(() => workspace.setMode(mode)), onSystem: workspace.setSystem });
models.build({
  onChoose: () => act(connect),
  onChange: (model) => {
    settings.adopt(model);
    workspace.render();
  },
});

byId("undo").onclick = actions.undo;
byId("clear").onclick = () => {
  act(() => workspace.current.turns.length && workspace.startNew());
  composer.focus();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || document.querySelector("dialog[open]")) return;
  if (isBusy()) stop();
  else transcript.inspector.close();
};

act(async (signal) => {
  await workspace.restore();
  await connect(signal);
});
