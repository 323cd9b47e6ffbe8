// Building elements. Strings only ever become text nodes or attribute values.

const UNPRINTABLE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;
const SHOWN = new Set(["title", "aria-label", "placeholder"]);

/** With escapes for what would be unseen, or would reorder the text around it. */
export function printable(text) {
  if (typeof text !== "string") return text;
  return text.replace(UNPRINTABLE, (found) => {
    const digits = found.charCodeAt(0).toString(16);
    return digits.length > 2 ? `\\u${digits.padStart(4, "0")}` : `\\x${digits.padStart(2, "0")}`;
  });
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    // The page's policy forbids the style attribute, but not this.
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null) node.setAttribute(name, SHOWN.has(name) ? printable(value) : value);
  }
  node.append(...present(children));
  return node;
}

/** Without what `condition && child` leaves behind. */
function present(children) {
  return children
    .flat(Infinity)
    .filter((child) => child)
    .map(printable);
}

/** `el("p.note", {title: "a"}, "text")`; the attributes may be left out. */
export function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return filled(node, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
  return node;
}

export function percent(part, whole) {
  return `${whole ? (100 * part) / whole : 0}%`;
}

export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

/** The first index from `low` to `high` for which `isPast` holds. It holds for all later ones. */
export function bisect(low, high, isPast) {
  let [first, last] = [low, high];
  while (first < last) {
    const middle = (first + last) >>> 1;
    if (isPast(middle)) last = middle;
    else first = middle + 1;
  }
  return first;
}
