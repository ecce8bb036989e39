// Gets a turn's reply from the server, token by token.

import * as api from "./api.js";
import { messagesOf } from "./conversation.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import { update, viewOf } from "./transcript.js";

const WAITING = "Waiting for the server";
const BUSY = "Waiting: the server is busy with other requests";

export class Generation {
  received = 0;
  #conversation;
  #turn;
  #onProgress;
  #options;
  #firstArrival = 0;

  /** `turn` is the last of `conversation`, and may start with tokens. `onProgress()` is called as it grows. */
  constructor(conversation, turn, signal, onProgress) {
    [this.#conversation, this.#turn, this.#onProgress] = [conversation, turn, onProgress];
    // Behind a balancer, the header leads to the replica that has the conversation cached.
    this.#options = { signal, headers: { "X-Chat-Id": conversation.id }, onBusy: () => this.#wait(BUSY) };
  }

  /** `choice` is { candidate, among }: a token to come first, and the one in whose lists it was found. */
  async run(choice) {
    const turn = this.#turn;
    this.#wait(WAITING);
    const model = await models.refresh(this.#options);
    const sampling = settings.sampling();
    // Turns stay left out only while the window that they did not fit is the same.
    const last = turn.tokens.length ? turn : this.#conversation.before(turn).findLast((each) => each.model);
    turn.dropped = last?.model === model.id && last.window === model.context_length ? last.dropped : 0;
    [turn.model, turn.window] = [model.id, model.context_length];
    if (choice) await this.#force(choice);
    if (turn.ending) return;
    for await (const event of this.#events(sampling)) this.#take(event);
  }

  #wait(reason) {
    viewOf(this.#turn).waiting = reason;
    update(this.#turn);
  }

  #events(options) {
    const [conversation, turn] = [this.#conversation, this.#turn];
    const input = conversation.isChat
      ? { messages: messagesOf(conversation.system, conversation.before(turn).slice(turn.dropped), turn) }
      : { prompt: turn.question };
    const kept = turn.tokens.map(({ id, bytes }) => ({ id, bytes }));
    return api.reply({ model: turn.model, ...input, kept, ...options }, this.#options);
  }

  /** Makes the server draw one given token, to learn the model's own probability for it and whether it ends a reply. */
  async #force({ candidate, among: { top, sampled_from } }) {
    const only = { max_tokens: 1, temperature: 0, repetition_penalty: 1, logit_bias: { [candidate.id]: 100 } };
    const events = [];
    for await (const event of this.#events(only)) events.push(event);
    const [opening, drawn] = events;
    const [token] = drawn.tokens;
    if (token.id !== candidate.id) throw new Error("The model finds that token too unlikely to continue from.");
    if (token.bytes.join() !== candidate.bytes.join()) {
      throw new Error("Another model wrote this reply, in tokens that the present one lacks. Retry gives a new reply.");
    }
    this.#take({ ...opening, start: { ...opening.start, seed: null } });
    const end = drawn.end.ending === "stop" ? { ending: "stop" } : undefined;
    this.#take({ ...drawn, tokens: [{ ...token, top, sampled_from, chosen: true }], end });
  }

  #take({ start, tokens = [], text, thinking, end }) {
    const [turn, view] = [this.#turn, viewOf(this.#turn)];
    if (start) {
      Object.assign(turn, { answer: "", thinking: "", seed: start.seed, dropped: turn.dropped + start.dropped });
    }
    turn.answer += text;
    turn.thinking += thinking;
    for (const token of tokens) {
      turn.tokens.push(token);
      if (this.received) view.rate = (1000 * this.received) / Math.max(performance.now() - this.#firstArrival, 1);
      else this.#firstArrival = performance.now();
      this.received += 1;
    }
    Object.assign(turn, end);
    this.#wait(start ? "Reading the prompt" : "");
    this.#onProgress();
  }
}
