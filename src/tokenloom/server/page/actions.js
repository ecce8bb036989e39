// What changes a conversation: sending, retrying, continuing, choosing a token, editing and undoing.

import { act, showBusy, showError } from "./activity.js";
import * as composer from "./composer.js";
import { newTurn } from "./conversation.js";
import { announce } from "./dom.js";
import { Generation } from "./generation.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";
import * as workspace from "./workspace.js";

const SAVE_MILLISECONDS = 2000;

function takeBack() {
  const { current } = workspace;
  const gone = current.undo();
  // A text to continue stays in the box when it is sent, so it needs returning only to an empty one.
  if (gone && (current.isChat || !composer.draft().question)) composer.giveBack(gone);
  workspace.render();
}

/**
 * Puts `turn` after the `earlier` ones, and gets its reply. If no token comes, what was there before comes back.
 * With `keepsOld`, what was there becomes a conversation of its own at the first token.
 */
async function answer(earlier, turn, signal, { choice, keepsOld }) {
  const { current } = workspace;
  const old = { ...current };
  const place = turn.tokens.length;
  const hadFocus = document.activeElement.closest("#turns, #inspector");
  if (earlier.length < old.turns.length) current.replaced = old.turns;
  current.commit([...earlier, turn]);
  workspace.render();
  workspace.save();
  settings.show(false);
  showBusy(true);
  announce("Generating.");
  const view = transcript.viewOf(turn);
  if (hadFocus) view.focus();
  if (!choice) transcript.followAgain();

  let savedAt = -Infinity;
  const generation = new Generation(current, turn, signal, () => {
    if (choice && turn.tokens[place]) {
      transcript.inspector.select(view, place);
      choice = null;
    }
    if (!generation.received || performance.now() - savedAt < SAVE_MILLISECONDS) return;
    savedAt = performance.now();
    if (current.replaced && keepsOld) workspace.setAside(old);
    current.replaced = null;
    workspace.save();
  });
  try {
    await generation.run(choice);
  } finally {
    current.replaced = null;
    turn.ending ??= signal.aborted ? "stopped" : "failed";
    if (generation.received) {
      workspace.render();
      announce(`${view.text} (${view.summary()})`);
    } else {
      takeBack();
    }
    await workspace.save();
  }
}

export function send() {
  act(async (signal) => {
    const { isChat, turns } = workspace.current;
    const { question, pictures } = composer.draft();
    if (!(isChat ? question.trim() || pictures.length : question)) return;
    settings.sampling();
    if (isChat) composer.clear();
    const turn = newTurn({ question, pictures: isChat ? pictures : [] });
    await answer(isChat ? turns : [], turn, signal, { keepsOld: !isChat });
  });
}

/** Answers `turn` in the place of `old` and those after it. Returns false if a setting must be mended first. */
function replace(old, turn, choice) {
  try {
    settings.sampling();
  } catch (error) {
    showError(error);
    return false;
  }
  act(async (signal) => {
    const { current } = workspace;
    if (!current.turns.includes(old)) return;
    await answer(current.before(old), turn, signal, { choice, keepsOld: old !== current.turns.at(-1) });
  });
  return true;
}

/** A turn that starts with the first `count` tokens of `old`. The server says what text they make. */
function branch(old, count) {
  const { model, window, dropped } = old;
  return newTurn(old, { tokens: old.tokens.slice(0, count), model, window, dropped });
}

export const ask = (old, message) => replace(old, newTurn(message));
export const retry = (old) => ask(old, old);

export function choose(old, index, candidate) {
  replace(old, branch(old, index), { candidate, among: old.tokens[index] });
}

export function resume(old) {
  const { answer, thinking } = old;
  replace(old, { ...branch(old, old.tokens.length), answer, thinking });
}

/** Puts the user's own text in the place of a reply. Later turns stay. */
export function rewrite(old, text) {
  if (text === old.answer) return;
  act(() => {
    const { current } = workspace;
    if (!current.turns.includes(old)) return;
    const edited = newTurn(old, { answer: text, ending: "edited" });
    current.commit(current.turns.map((turn) => (turn === old ? edited : turn)));
    workspace.render();
    transcript.viewOf(edited).focus();
    return workspace.save();
  });
}

export function undo() {
  const { turns } = workspace.current;
  act(async () => {
    // Stopping a reply before its first token has already taken its turn back.
    if (workspace.current.turns === turns) takeBack();
    await workspace.save();
    await workspace.dropCopy();
  });
}
