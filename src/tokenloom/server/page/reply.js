// A reply's text: one shaded span for each token, or for the tokens that share a character.

import { element } from "./dom.js";
import { band, decode, printable, probability } from "./tokens.js";

export class Reply {
  tokens = [];
  hasThoughts = false;
  #groups = []; // for each token, its { span, first, count }
  #groupOfSpan = new Map();
  #unfinished = null; // the group that ends within a character
  #block = null; // each line of text is a block, so that a new token lays out only the last

  /** `lead` is plain text for the tokens to follow. */
  constructor(root, lead) {
    this.root = root;
    if (lead) this.#place(element("span", { className: "lead" }, printable(lead)));
  }

  add(token) {
    if (this.tokens.at(-1)?.thought && !token.thought) this.#block = null;
    const group = this.#unfinished ?? this.#newGroup();
    this.tokens.push(token);
    this.#groups.push(group);
    group.count += 1;
    const { text, rest } = this.#decode(group);
    this.#draw(group, text);
    if (token.thought) this.#markThoughts();
    this.#unfinished = rest ? group : null;
    if (!rest && text.endsWith("\n")) this.#block = null;
  }

  finish() {
    if (this.#unfinished) {
      const { text, rest } = this.#decode(this.#unfinished);
      this.#draw(this.#unfinished, text + rest);
    }
  }

  span(index) {
    return this.#groups[index].span;
  }

  /** The index of the token that holds an element, if one does. */
  indexAt(target) {
    return this.#groupOfSpan.get(target.closest(".token"))?.first;
  }

  /** Which part of what text a token is, if it shares a character with others. */
  part(index) {
    const { span, first, count } = this.#groups[index];
    return count > 1 ? { number: index - first + 1, count, text: span.textContent.trim() } : null;
  }

  /** The nearest token on the line above (-1) or below (1). */
  onNextLine(index, step) {
    const wider = (a, b) => (b.width > a.width ? b : a); // a token's space may hang on the line before it
    const box = (at) => [...this.span(at).getClientRects()].reduce(wider);
    const middle = ({ left, right }) => (left + right) / 2;
    const sameLine = (a, b) => Math.abs(a.top - b.top) < a.height / 2;
    const from = box(index);
    const distance = (at) => Math.abs(middle(box(at)) - middle(from));
    let best = null;
    for (let at = index + step; this.tokens[at]; at += step) {
      if (!this.span(at).getClientRects().length || sameLine(from, box(at))) continue;
      if (best !== null && !sameLine(box(best), box(at))) break;
      if (best === null || distance(at) < distance(best)) best = at;
    }
    return best ?? index;
  }

  /** Thinking opens a reply, so all lines so far are part of it: its marker may have taken several tokens. */
  #markThoughts() {
    this.hasThoughts = true;
    let line = this.root.lastElementChild;
    while (line && !line.classList.contains("thought")) {
      line.classList.add("thought");
      line = line.previousElementSibling;
    }
  }

  #newGroup() {
    const group = { span: element("span", {}), first: this.tokens.length, count: 0 };
    this.#groupOfSpan.set(group.span, group);
    this.#place(group.span);
    return group;
  }

  #place(span) {
    this.#block ??= this.root.appendChild(element("div", { dir: "auto" }));
    this.#block.append(span);
  }

  #members({ first, count }) {
    return this.tokens.slice(first, first + count);
  }

  #decode(group) {
    return decode(this.#members(group).flatMap((token) => token.bytes));
  }

  #draw(group, text) {
    const members = this.#members(group);
    const { span } = group;
    span.classList.add("token");
    span.classList.toggle("special", members.some((token) => token.special));
    span.classList.toggle("chosen", members.some((token) => token.chosen));
    span.dataset.band = band(Math.min(...members.map(probability)));
    const marked = (part) => (part === "\n" ? element("span", { className: "break" }, part) : part);
    span.replaceChildren(...printable(text).split(/(\n)/).filter(Boolean).map(marked));
  }
}
