// How a token and its probability are written.

export const BANDS = [
  { least: 0.7, name: "likely", label: "70% or more" },
  { least: 0.3, name: "fair", label: "30–70%" },
  { least: 0.1, name: "unlikely", label: "10–30%" },
  { least: 0, name: "rare", label: "under 10%" },
];

const MARKS = { " ": "·", "\n": "↵", "\t": "⇥" };

export const probability = (token) => Math.exp(token.logprob ?? -Infinity);
export const band = (share) => BANDS.find(({ least }) => share >= least).name;

export function percent(token) {
  const share = 100 * probability(token);
  if (share < 0.1) return "<0.1%";
  return `${share.toFixed(share >= 99.95 ? 0 : 1)}%`;
}

/** The whole characters in some bytes, and U+FFFD as `rest` if they end within one. */
export function decode(bytes) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return { text: decoder.decode(Uint8Array.from(bytes), { stream: true }), rest: decoder.decode() };
}

const hex = (number, digits) => number.toString(16).toUpperCase().padStart(digits, "0");
const codePoint = (character) => `‹U+${hex(character.codePointAt(0), 4)}›`;

/** Spells out control characters, and those that would reorder the text around them. */
export const printable = (text) => text.replace(/[^\P{Cc}\n\t]|[\u202a-\u202e\u2066-\u2069]/gu, codePoint);

/** A token on its own, with nothing invisible. Part of a character is shown as its bytes. */
export function tokenName(token) {
  const whole = new TextEncoder().encode(token.text).join() === token.bytes.join();
  if (!whole) return `‹${token.bytes.map((byte) => hex(byte, 2)).join(" ")}›`;
  return token.text.replace(/[\p{Cc}\p{Cf}\p{Z}]/gu, (each) => MARKS[each] ?? codePoint(each)) || `‹id ${token.id}›`;
}

/** The same for a screen reader, which skips marks. */
export function spokenName(token) {
  if (/^\s+$/.test(token.text)) return token.text.includes("\n") ? "line break" : "space";
  return tokenName(token).replace(/^·/, "");
}
