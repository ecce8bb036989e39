// A double click or double tap does one thing, whatever its first half brings under the pointer.

const MILLISECONDS = 500;
const PIXELS = { mouse: 4, finger: 30 };

let last = null;
let pointer = "mouse";

/** Not every browser counts clicks in `detail`, least of all for a finger. */
function isSecond({ detail, timeStamp, clientX, clientY }) {
  if (!last) return false;
  const isNear = Math.hypot(clientX - last.clientX, clientY - last.clientY) < PIXELS[pointer];
  return detail > 1 || (isNear && timeStamp - last.timeStamp < MILLISECONDS);
}

function onClick(event) {
  if (!event.detail) return; // from the keyboard
  const { timeStamp, clientX, clientY } = event;
  const pressed = event.target.closest("button");
  const repeats = pressed === last?.pressed && pressed?.hasAttribute("data-repeats");
  if (pressed && !repeats && isSecond(event)) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    last = { timeStamp, clientX, clientY, pressed };
  }
}

/** Keeps the second click from any button, except one with `data-repeats` that got the first too. */
export function ignoreSecondClicks() {
  addEventListener("pointerdown", ({ pointerType }) => (pointer = pointerType === "mouse" ? "mouse" : "finger"), true);
  addEventListener("keydown", () => (last = null), true);
  addEventListener("click", onClick, true);
}
