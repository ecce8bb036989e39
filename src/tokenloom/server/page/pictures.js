// A message's pictures, small. These are the only images whose source is not the page's own.

import { button, element } from "./dom.js";

/** List items for some data URLs. With `onChange(urls)`, each can be removed. */
export const thumbnails = (urls, onChange) =>
  urls.map((src, index) => {
    const name = `picture ${index + 1}`;
    const remove = () => onChange(urls.filter((_, at) => at !== index));
    const controls = onChange ? [button("×", { ariaLabel: `Remove ${name}`, onclick: remove })] : [];
    return element("li", {}, element("img", { src, alt: `Attached ${name}` }), ...controls);
  });
