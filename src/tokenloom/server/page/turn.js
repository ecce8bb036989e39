// How a turn is shown: its message, its reply in both views, and how that came about.

import { copies } from "./clipboard.js";
import { counted, fromTemplate } from "./dom.js";
import { edit } from "./editor.js";
import { thumbnails } from "./pictures.js";
import { Reading } from "./reading.js";
import { Reply } from "./reply.js";
import { printable } from "./tokens.js";

const ENDINGS = { length: "reached the limit", stopped: "stopped", failed: "interrupted", edited: "edited" };
const LIMITS = { context_length: "filled the context window", cache_bytes: "filled the server's cache" };

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export class TurnView {
  waiting = ""; // what the reply waits for, until its next token comes
  rate = 0; // in tokens a second, until the server gives its own
  #isChat;
  #reading;
  #isFinished = false;

  /** `actions` has what its buttons do: retry, resume, ask and rewrite, each of which takes the turn. */
  constructor(turn, isChat, actions) {
    this.turn = turn;
    this.#isChat = isChat;
    this.root = fromTemplate("turn");
    const isPlain = turn.ending === "edited" || turn.ending === "opened";
    this.reply = new Reply(this.#part("reply"), isChat ? (isPlain ? turn.answer : "") : turn.question);
    this.#reading = new Reading(this.#part("reading"));
    this.#part("asked").textContent = isChat ? turn.question : "";
    this.#part("pictures").append(...thumbnails(turn.pictures));
    this.#part("question").hidden = this.#part("edit-reply").hidden = !isChat;
    this.#part("fold").onclick = () => this.unfold(!this.root.classList.contains("unfolded"));
    this.#part("retry").onclick = () => actions.retry(turn);
    this.#part("continue").onclick = () => actions.resume(turn);
    copies(this.#part("copy"), () => this.text);
    this.#part("edit-message").onclick = () => {
      const onDone = (question, pictures) => actions.ask(turn, { question, pictures });
      edit(this.#part("question"), { text: turn.question, pictures: turn.pictures, verb: "Send again", onDone });
    };
    this.#part("edit-reply").onclick = () => {
      edit(this.#part("answer"), { text: turn.answer, verb: "Keep", onDone: (text) => actions.rewrite(turn, text) });
    };
  }

  #part(name) {
    return this.root.querySelector(`.${name}`);
  }

  get text() {
    return this.#isChat ? this.turn.answer : this.turn.question + this.turn.answer;
  }

  focus() {
    const shown = this.reply.root.offsetParent ? this.reply.root : this.#reading.root;
    shown.focus({ preventScroll: true });
  }

  unfold(open) {
    this.root.classList.toggle("unfolded", open);
    this.#part("fold").ariaExpanded = String(open);
  }

  /** Catches up with the turn. `model` is the name of the one in use. */
  update({ isReading, model }) {
    const { turn, reply } = this;
    for (const token of turn.tokens.slice(reply.tokens.length)) reply.add(token);
    if (turn.ending && !this.#isFinished) reply.finish();
    this.#isFinished = Boolean(turn.ending);
    reply.root.ariaBusy = String(!turn.ending);
    this.root.classList.toggle("writing", !turn.ending);
    if (isReading && this.#isChat) this.#reading.showMarkdown(turn.answer);
    else if (isReading) this.#reading.showPlain(this.text);
    this.#part("fold").hidden = !turn.thinking.trim() && !reply.hasThoughts;
    setText(this.#part("fold"), !turn.ending && turn.tokens.at(-1)?.thought ? "Thinking…" : "Thinking");
    setText(this.#part("thinking"), printable(turn.thinking.trim()));
    setText(this.#part("waiting"), turn.ending ? "" : this.waiting);
    setText(this.#part("speed"), this.summary(model));
    this.#part("continue").hidden = turn.ending === "stop" || !turn.tokens.length;
  }

  /** Says that the model did not see the first turns, if it saw fewer than for the turn `before`. */
  showDropped(before, hasSystem) {
    const { dropped } = this.turn;
    const oldest = dropped === 1 ? "turn is" : `${dropped} turns are`;
    const kept = hasSystem ? ", and the system message is kept" : "";
    const note = `The context window is full: the oldest ${oldest} left out${kept}.`;
    setText(this.#part("dropped"), dropped && dropped !== before?.dropped ? note : "");
  }

  summary(model) {
    const { tokens, timings, seed, cutBy, ending, model: author } = this.turn;
    const rate = timings?.decode_rate ?? this.rate;
    return [
      tokens.length && counted(tokens.length, "token"),
      rate && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
      timings && `first in ${timings.first_token_seconds.toFixed(2)} s`,
      seed !== null && `seed ${seed}`,
      model && author !== model && author,
      LIMITS[cutBy] ?? ENDINGS[ending],
    ].filter(Boolean).join(" · ");
  }
}
