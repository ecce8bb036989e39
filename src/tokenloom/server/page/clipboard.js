// Copy buttons.

import { announce } from "./dom.js";

/** For a page on plain HTTP, as on a home network, which has no `navigator.clipboard`. */
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyByCommand(text);
  }
}

/** Makes `button` copy what `getText()` gives, and say so. */
export function copies(button, getText) {
  button.onclick = async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    announce(button.textContent);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}
