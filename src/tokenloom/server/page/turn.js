// A prompt, its reply, and how quickly that came.

import { byId } from "./dom.js";
import { Reply } from "./reply.js";

const ENDINGS = { length: "reached the limit", stopped: "stopped", failed: "interrupted" };
const LIMITS = { context_length: "filled the context window", cache_bytes: "filled the server's cache" };

export class Turn {
  ending = null; // the server's finish_reason, or "stopped" or "failed"
  #cutBy = null;
  received = 0;
  #firstArrival = 0;
  #rate = 0;
  #timings = null;

  /** `prompt` is { text, ids, isChat }, and `tokens` are those that the reply starts with. */
  constructor(prompt, tokens = []) {
    this.prompt = prompt;
    this.root = byId("turn").content.firstElementChild.cloneNode(true);
    const asked = this.root.querySelector(".asked");
    if (prompt.isChat) asked.textContent = prompt.text;
    else asked.remove();
    this.reply = new Reply(this.root.querySelector(".reply"), prompt.isChat ? "" : prompt.text);
    this.reply.root.ariaBusy = "true";
    for (const token of tokens) this.reply.add(token);
  }

  /** The ids of the prompt and of the reply's first `count` tokens. */
  ids(count) {
    return [...this.prompt.ids, ...this.reply.tokens.slice(0, count).map((token) => token.id)];
  }

  /** The reply's ids, without its end token. */
  get answerIds() {
    return this.reply.tokens.slice(0, this.ending === "stop" ? -1 : undefined).map((token) => token.id);
  }

  take({ choices: [choice], timings }) {
    for (const token of choice?.tokens ?? []) {
      this.reply.add(token);
      if (this.received) this.#rate = (1000 * this.received) / Math.max(performance.now() - this.#firstArrival, 1);
      else this.#firstArrival = performance.now();
      this.received += 1;
    }
    this.ending = choice?.finish_reason ?? this.ending;
    this.#cutBy = choice?.cut_by ?? this.#cutBy;
    this.#timings = timings ?? this.#timings;
    this.#showSpeed();
  }

  /** `ending` counts only if the server gave none. */
  finish(ending) {
    this.ending ??= ending;
    this.reply.finish(this.ending === "stop");
    this.reply.root.ariaBusy = "false";
    this.root.querySelector(".continue").hidden = this.ending === "stop";
    this.#showSpeed();
  }

  get summary() {
    const count = this.reply.tokens.length;
    const rate = this.#timings?.decode_rate ?? this.#rate;
    return [
      `${count} token${count === 1 ? "" : "s"}`,
      rate && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
      this.#timings && `first in ${this.#timings.first_token_seconds.toFixed(2)} s`,
      LIMITS[this.#cutBy] ?? ENDINGS[this.ending],
    ].filter(Boolean).join(" · ");
  }

  #showSpeed() {
    this.root.querySelector(".speed").textContent = this.summary;
  }
}
