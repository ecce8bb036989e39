// A conversation as plain data, and its earlier versions.

const MOST_UNDOS = 30;
const TITLE_LENGTH = 80;

export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

/** A message and its reply. It changes only until it has an `ending`: after that, a change makes a new turn. */
export const newTurn = ({ question, pictures }, rest) => ({
  id: newId(),
  question,
  pictures, // data URLs
  answer: "",
  thinking: "",
  tokens: [], // none if the answer was edited, or came from a file
  ending: null, // the server's finish reason, or "stopped", "failed", "edited" or "opened"
  cutBy: null,
  timings: null,
  seed: null,
  model: null,
  window: null,
  dropped: 0, // how many of the first turns that model did not see, in that window
  ...rest,
});

function asked({ question, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

/** The messages of a saved chat. The turn `unanswered` gives only its question. */
export function messagesOf(system, turns, unanswered) {
  return [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => [asked(turn), { role: "assistant", content: turn.answer }]),
    ...(unanswered ? [asked(unanswered)] : []),
  ];
}

export class Conversation {
  #earlier = [];
  /** The turns to keep in place of `turns`, while the reply that replaces them has no token. */
  replaced = null;

  /** `systemAt` is when the system message was last typed in. */
  constructor({ id = newId(), mode, system, systemAt = 0, turns = [], updated = Date.now(), revision = null }) {
    Object.assign(this, { id, mode, system, systemAt, turns, updated, revision });
  }

  get isChat() {
    return this.mode === "chat";
  }

  get title() {
    const words = (this.replaced ?? this.turns)[0]?.question.trim().slice(0, 2 * TITLE_LENGTH).replace(/\s+/g, " ") ?? "";
    return [...words].slice(0, TITLE_LENGTH).join("") || "Untitled";
  }

  get canUndo() {
    return this.#earlier.length + this.turns.length > 0;
  }

  before(turn) {
    return this.turns.slice(0, this.turns.indexOf(turn));
  }

  commit(turns) {
    this.#earlier = [...this.#earlier.slice(1 - MOST_UNDOS), this.turns];
    [this.turns, this.updated] = [turns, Date.now()];
  }

  /** Takes back the last change, or else the last turn. Returns the turn whose message is thereby gone, if one is. */
  undo() {
    const undone = this.turns;
    this.turns = this.#earlier.pop() ?? undone.slice(0, -1);
    const [last, now] = [undone.at(-1), this.turns[undone.length - 1]];
    return last?.question === now?.question && last?.pictures === now?.pictures ? undefined : last;
  }
}
