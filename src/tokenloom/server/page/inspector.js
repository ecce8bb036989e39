// The selected token and its candidates, by pointer and by keyboard.

import { announce, byId, element, hasModifier } from "./dom.js";
import { percent, probability, spokenName, tokenName } from "./tokens.js";

export class Inspector {
  #view = null;
  #index = 0;
  #onChoose;

  /** `onChoose(view, index, candidate)` is called to put a candidate in a token's place. */
  constructor(onChoose) {
    this.#onChoose = onChoose;
    byId("previous").onclick = () => this.select(this.#view, this.#index - 1);
    byId("next").onclick = () => this.select(this.#view, this.#index + 1);
    byId("close").onclick = () => {
      this.#view.reply.root.focus({ preventScroll: true });
      this.close();
    };
    byId("selected").onkeydown = (event) => handle(event, this.#candidateKeys(event.target));
  }

  watch(view) {
    view.reply.root.onclick = ({ target }) => {
      const index = view.reply.indexAt(target);
      if (index !== undefined && getSelection().isCollapsed) this.select(view, index);
    };
    view.reply.root.onkeydown = (event) => handle(event, this.#replyKeys(view));
  }

  get isOpen() {
    return this.#view !== null;
  }

  select(view, index) {
    const { reply } = view;
    const token = reply.tokens[index];
    if (!token) return;
    this.close();
    if (reply.span(index).closest(".thought")) view.unfold(true);
    [this.#view, this.#index] = [view, index];
    const part = reply.part(index);
    const place = `Token ${index + 1}${part ? `, part ${part.number} of ${part.count} of ${part.text}` : ""}`;
    byId("token-name").replaceChildren(nameOf(token), element("span", { className: "share" }, percent(token)));
    byId("token-facts").textContent = `${place} · id ${token.id}${token.chosen ? " · your choice" : ""}`;
    const isListed = token.top.some(({ id }) => id === token.id);
    byId("top").replaceChildren(...[...token.top, ...(isListed ? [] : [token])].map((each) => this.#row(each, token)));
    byId("top").classList.toggle("extended", !isListed);
    byId("left").replaceChildren(...token.sampled_from.map((each) => this.#row(each, token)));
    byId("top").querySelector("[aria-current=true]").tabIndex = 0;
    byId("inspector").classList.add("open");
    reply.span(index).classList.add("selected");
    reply.span(index).scrollIntoView({ block: "nearest" });
    announce(`${spokenName(token)}, ${percent(token)}. ${place}.`);
  }

  close() {
    this.#view?.reply.span(this.#index).classList.remove("selected");
    this.#view = null;
    byId("inspector").classList.remove("open");
  }

  closeIfGone() {
    if (!this.#view?.root.isConnected) this.close();
  }

  #row(candidate, token) {
    const button = element(
      "button",
      {
        type: "button",
        tabIndex: -1,
        title: `${tokenName(candidate)} (id ${candidate.id})`,
        ariaLabel: `${spokenName(candidate)}, ${percent(candidate)}`,
        ariaCurrent: String(candidate.id === token.id),
        onclick: () => this.#onChoose(this.#view, this.#index, candidate),
      },
      nameOf(candidate),
      element("span", { className: "share" }, percent(candidate)),
      element("progress", { value: probability(candidate), ariaHidden: "true" }),
    );
    return element("li", {}, button);
  }

  #replyKeys(view) {
    const { reply } = view;
    const to = (index) => () => this.select(view, index);
    const [first, last] = [to(0), to(reply.tokens.length - 1)];
    const ends = { Home: first, End: last };
    if (view !== this.#view) {
      return { ...ends, ArrowRight: first, ArrowDown: first, Enter: first, ArrowLeft: last, ArrowUp: last };
    }
    return {
      ArrowLeft: to(this.#index - 1),
      ArrowRight: to(this.#index + 1),
      ArrowUp: () => this.select(view, reply.onNextLine(this.#index, -1)),
      ArrowDown: () => this.select(view, reply.onNextLine(this.#index, 1)),
      ...ends,
      Enter: () => byId("candidates").querySelector("[tabindex='0']").focus(),
      Escape: () => this.close(),
    };
  }

  #candidateKeys(focused) {
    const Escape = () => this.#view.reply.root.focus({ preventScroll: true });
    const lists = ["top", "left"].map((id) => [...byId(id).querySelectorAll("button")]);
    const column = lists.findIndex((list) => list.includes(focused));
    if (column < 0) return { Escape };
    const row = lists[column].indexOf(focused);
    const to = (list, at) => () => {
      const button = list[Math.max(0, Math.min(at, list.length - 1))] ?? focused;
      for (const each of lists.flat()) each.tabIndex = each === button ? 0 : -1;
      button.focus();
    };
    return {
      ArrowUp: to(lists[column], row - 1),
      ArrowDown: to(lists[column], row + 1),
      ArrowLeft: to(lists[0], row),
      ArrowRight: to(lists[1], row),
      Escape,
    };
  }
}

const nameOf = (token) => element("bdi", { className: "name" }, tokenName(token));

function handle(event, actions) {
  if (hasModifier(event) || !actions[event.key]) return;
  event.preventDefault();
  event.stopPropagation();
  actions[event.key]();
}
