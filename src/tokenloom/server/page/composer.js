// The box in which a message is written, and the pictures attached to it.

import { isBusy, showError, stop } from "./activity.js";
import * as database from "./database.js";
import { byId, isSendKey } from "./dom.js";
import { onFiles, readDataUrl } from "./files.js";
import { thumbnails } from "./pictures.js";
import { recall, remember } from "./preferences.js";

const box = byId("prompt");
let pictures = [];

export const draft = () => ({ question: box.value, pictures });
export const focus = () => box.focus();
export const keepPictures = () => database.savePictures(pictures).catch(showError);

function setText(text) {
  box.value = text;
  remember("draft", text);
}

function showPictures(urls) {
  pictures = urls;
  byId("attached").replaceChildren(...thumbnails(urls, setPictures));
}

function setPictures(urls) {
  showPictures(urls);
  keepPictures();
}

export function clear() {
  setText("");
  if (pictures.length) setPictures([]);
}

/** Puts a message back, before whatever has been typed since. */
export function giveBack(message) {
  setText([message.question, box.value].filter(Boolean).join("\n"));
  if (message.pictures.length) setPictures([...message.pictures, ...pictures]);
}

export function adapt({ isChat, readsPictures }) {
  byId("prompt-label").textContent = box.placeholder = isChat ? "Message" : "Text to continue";
  byId("attach").hidden = !(isChat && readsPictures);
  byId("attached").hidden = !isChat;
}

async function attach(files) {
  try {
    const other = files.find(({ type }) => !type.startsWith("image/"));
    if (other) throw new Error(`${other.name} is not a picture.`);
    const urls = await Promise.all(files.map(readDataUrl));
    setPictures([...pictures, ...urls]);
  } catch (error) {
    showError(error);
  }
}

function takeFiles(event, { files }) {
  if (!files.length || byId("attach").hidden) return;
  event.preventDefault();
  attach([...files]);
}

export function build(onSend) {
  box.value ||= recall("draft") ?? "";
  box.oninput = () => remember("draft", box.value);
  box.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    if (!isBusy()) onSend();
  };
  // Cells copied from a spreadsheet come with a picture of themselves, and it is their text that is meant.
  box.onpaste = (event) => void (event.clipboardData.getData("text/plain") || takeFiles(event, event.clipboardData));
  box.ondrop = (event) => takeFiles(event, event.dataTransfer);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (isBusy()) stop();
    else onSend();
  };
  byId("attach").onclick = () => byId("picture-files").click();
  onFiles(byId("picture-files"), attach);
  database.loadPictures().then((urls) => showPictures([...urls, ...pictures]), showError);
}
