// Reading the user's files, and saving and opening chats in the format of `tokenloom chat`.

import * as api from "./api.js";
import { Conversation, messagesOf, newTurn } from "./conversation.js";
import { element } from "./dom.js";

export const readDataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

/** Calls `listener` with the files chosen in `input`, even if they are the same again. */
export function onFiles(input, listener) {
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) listener(files);
  };
}

export function saveChat({ system, turns, title }, defaultModel) {
  const saved = {
    format: "tokenloom-chat",
    version: turns.some(({ pictures }) => pictures.length) ? 2 : 1,
    model: turns.findLast(({ model }) => model)?.model ?? defaultModel,
    messages: messagesOf(system, turns),
  };
  const href = URL.createObjectURL(new Blob([JSON.stringify(saved, null, 2), "\n"], { type: "application/json" }));
  const name = title.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.slice(0, 6).join("-") ?? "chat";
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Gives the file's `conversation`, and as `draft` its last message if that had no reply. */
export async function openChat(file, options) {
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const { system, turns, unanswered, pictures } = await api.openChat(file.name, await readDataUrl(file), options);
  const opened = turns.map((turn) => newTurn(turn, { answer: turn.answer, ending: "opened" }));
  return {
    conversation: new Conversation({ mode: "chat", system: system ?? "", turns: opened }),
    draft: unanswered === null ? null : { question: unanswered, pictures },
  };
}
