// A reply for reading: its Markdown as elements. The server parses it, and only the tags listed here are made.

import { parseMarkdown } from "./api.js";
import { copies } from "./clipboard.js";
import { button, element } from "./dom.js";
import { printable } from "./tokens.js";

const PLAIN_TAGS = new Set("p h1 h2 h3 h4 h5 h6 blockquote ul li hr thead tbody tr em strong s code".split(" "));
const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;

let queue = Promise.resolve(); // one request at a time, however many replies there are

function codeBlock(code, language) {
  const copy = copies(button("Copy", { ariaLabel: "Copy code" }), () => code);
  const caption = element("figcaption", {}, element("span", {}, printable(language)), copy);
  return element("figure", { dir: "ltr" }, caption, element("pre", { tabIndex: 0 }, printable(code)));
}

/** Its items keep the numbers that were written, which may count down or be years. */
function numberedList(items) {
  const list = element("ol", { dir: "auto" }, ...items);
  list.style.setProperty("--digits", String(Math.max(...items.map((item) => item.value))).length);
  return list;
}

function build(node) {
  if (typeof node === "string") return printable(node);
  const [tag, parts, detail] = node;
  if (tag === "pre") return codeBlock(parts[0], detail);
  const children = parts.map(build);
  if (tag === "a" && WEB_ADDRESS.test(detail)) {
    return element(tag, { href: detail, title: detail, target: "_blank", rel: "noopener noreferrer" }, ...children);
  }
  if (tag === "ol") return numberedList(children);
  if (tag === "li" && detail) return element(tag, { value: Number(detail) }, ...children);
  if (tag === "th" || tag === "td") return element(tag, { className: detail && `align-${detail}` }, ...children);
  if (tag === "table") return element("div", { className: "table" }, element(tag, {}, ...children));
  return element(PLAIN_TAGS.has(tag) ? tag : "span", /^(p|h\d|ul)$/.test(tag) ? { dir: "auto" } : {}, ...children);
}

export class Reading {
  #wanted = "";
  #parsed = ""; // the text that the server's elements were last shown for
  #blocks = []; // as JSON, to tell which have changed
  #isWaiting = false;

  constructor(root) {
    this.root = root;
  }

  showPlain(text) {
    this.#draw(text ? [["p", [text], ""]] : []);
  }

  /** Shows `text` as it is until the server has parsed it, or if it does not. A growing text is parsed now and then. */
  showMarkdown(text) {
    this.#wanted = text;
    if (!this.#parsed) this.showPlain(text);
    if (!this.#isWaiting && text !== this.#parsed) this.#catchUp();
  }

  async #catchUp() {
    const text = this.#wanted;
    this.#isWaiting = true;
    this.root.ariaBusy = "true";
    const blocks = await (queue = queue.then(() => parseMarkdown(text)).catch(() => null));
    this.#parsed = blocks ? text : "";
    if (blocks) this.#draw(blocks);
    else this.showPlain(this.#wanted);
    // Parsing takes the server's time from the model, so the pause grows with the text.
    if (text !== this.#wanted) await new Promise((resolve) => setTimeout(resolve, 100 + text.length / 20));
    this.#isWaiting = false;
    if (text !== this.#wanted) this.#catchUp();
    else this.root.ariaBusy = "false";
  }

  /** Leaves the first blocks alone while they are the same, so that text selected in them stays so. */
  #draw(blocks) {
    const keys = blocks.map((block) => JSON.stringify(block));
    let same = 0;
    while (same < keys.length && keys[same] === this.#blocks[same]) same += 1;
    while (this.root.children.length > same) this.root.lastElementChild.remove();
    this.root.append(...blocks.slice(same).map(build));
    this.#blocks = keys;
  }
}
