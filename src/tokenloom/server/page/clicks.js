// A double click or double tap does one thing, whatever its first half brings under the pointer.

const MILLISECONDS = 500;
const PIXELS = 30;

/** Keeps the second click from any button, except one with `data-repeats` that got the first too. */
export function ignoreSecondClicks() {
  let last = null;
  const onClick = (event) => {
    if (!event.detail) return; // from the keyboard
    const { timeStamp, clientX, clientY } = event;
    const pressed = event.target.closest("button");
    // A mouse's clicks are counted by the system. A finger's are not in every browser.
    const isNear = last && Math.hypot(clientX - last.clientX, clientY - last.clientY) < PIXELS;
    const isSecond = event.detail > 1 || (last?.byFinger && isNear && timeStamp - last.timeStamp < MILLISECONDS);
    const repeats = pressed === last?.pressed && pressed?.hasAttribute("data-repeats");
    if (pressed && isSecond && !repeats) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      last = { timeStamp, clientX, clientY, pressed, byFinger };
    }
  };
  let byFinger = false;
  addEventListener("pointerdown", ({ pointerType }) => (byFinger = pointerType !== "mouse"), true);
  addEventListener("click", onClick, true);
}
