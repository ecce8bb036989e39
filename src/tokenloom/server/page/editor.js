// Editing a message in its place.

import { fromTemplate, isSendKey } from "./dom.js";
import { thumbnails } from "./pictures.js";

/** Covers `part` with a box. Unless the user cancels, `onDone(text, pictures)` is called. False keeps the box open. */
export function edit(part, { text, pictures = [], verb, onDone }) {
  const form = fromTemplate("editor");
  const box = form.querySelector("textarea");
  const opener = document.activeElement;
  const showPictures = (urls) => {
    pictures = urls;
    form.querySelector(".pictures").replaceChildren(...thumbnails(urls, showPictures));
  };
  const close = () => {
    form.remove();
    part.hidden = false;
    opener.focus();
  };
  showPictures(pictures);
  box.value = text;
  form.querySelector(".primary").textContent = verb;
  form.querySelector(".cancel").onclick = close;
  form.onsubmit = (event) => {
    event.preventDefault();
    if ((box.value.trim() || pictures.length) && onDone(box.value, pictures) !== false) close();
  };
  form.onkeydown = (event) => {
    if (event.key === "Escape") close();
    else if (event.target === box && isSendKey(event)) form.requestSubmit();
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  part.hidden = true;
  part.after(form);
  box.focus();
  form.scrollIntoView({ block: "nearest" });
}
