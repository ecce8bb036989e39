// The dialog that lists conversations, saves and opens them, and has the switch for keeping them.

import { act, isBusy, notify, showError } from "./activity.js";
import * as composer from "./composer.js";
import { button, byId, counted, element } from "./dom.js";
import { onFiles, openChat, saveChat } from "./files.js";
import * as models from "./models.js";
import { isKeeping, onKeepingChange, setKeeping } from "./preferences.js";
import * as workspace from "./workspace.js";

const dialog = byId("library");
const DATES = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

async function existing(id) {
  const found = await workspace.find(id);
  if (!found) throw new Error("That conversation has been deleted in another tab.");
  return found;
}

function row({ id, title, mode, updated, turns }) {
  const isOpen = id === workspace.current.id;
  const facts = `${mode === "chat" ? counted(turns.length, "turn") : "Completion"} · ${DATES.format(updated)}`;
  const open = button(element("bdi", {}, title), { className: "title", ariaCurrent: String(isOpen) });
  open.append(element("span", { className: "note" }, facts));
  open.onclick = () => {
    dialog.close();
    if (!(isOpen && isBusy())) act(async () => workspace.open(await existing(id)));
  };
  const save = button("Save", { ariaLabel: `Save ${title}`, hidden: mode !== "chat" });
  save.onclick = () => existing(id).then((found) => saveChat(found, models.current()?.id ?? ""), showError);
  const remove = button("Delete", { ariaLabel: `Delete ${title}` });
  remove.onclick = () => {
    if (!confirm(`Delete “${title}”?`)) return;
    const drop = () => workspace.remove(id).then(showList);
    if (isOpen) act(drop); // which stops its reply first
    else drop().catch(showError);
  };
  return element("li", {}, open, save, remove);
}

async function showList() {
  byId("conversations").replaceChildren(...(await workspace.list()).map(row));
  if (dialog.open && !dialog.contains(document.activeElement)) byId("open-file").focus();
}

function showKeeping() {
  byId("keep").checked = isKeeping();
  byId("kept").textContent = isKeeping()
    ? "Conversations are kept in this browser. Chats has the list, and a switch to turn that off."
    : "Conversations are not kept: a reload forgets them.";
}

async function switchKeeping() {
  const keeping = byId("keep").checked;
  const others = keeping ? [] : (await workspace.list()).filter(({ id }) => id !== workspace.current.id);
  if (!others.length || confirm(`This deletes ${counted(others.length, "other conversation")} from this browser.`)) {
    setKeeping(keeping);
    await (keeping ? Promise.all([workspace.saveAll(), composer.keepPictures()]) : workspace.forgetOthers());
  }
  showKeeping();
  await showList();
}

function openFile([file]) {
  dialog.close();
  act(async (signal) => {
    const onBusy = () => notify("Waiting: the server is busy with other requests.");
    const { conversation, draft } = await openChat(file, { signal, onBusy });
    workspace.open(conversation);
    if (draft) composer.giveBack(draft);
    await workspace.save();
    notify(`Opened ${file.name}.`);
  });
}

function followDeletion(id) {
  const drop = () => workspace.discard(id).then(showList);
  if (id !== workspace.current.id) return void drop().catch(showError);
  act(async () => {
    await drop();
    notify("The conversation that was open has been deleted in another tab.");
  });
}

export function build() {
  showKeeping();
  onKeepingChange(() => {
    if (!isKeeping()) workspace.releaseOthers();
    showKeeping();
  });
  workspace.onRemoved(followDeletion);
  byId("show-library").onclick = () => showList().then(() => dialog.showModal());
  byId("close-library").onclick = () => dialog.close();
  byId("keep").onchange = () => switchKeeping().catch(showError);
  byId("open-file").onclick = () => byId("chat-file").click();
  onFiles(byId("chat-file"), openFile);
}
