// The pieces that views share.

import { clamp, el, fill, percent } from "./dom.js";
import { link } from "./state.js";

export function card(title, aside, ...children) {
  return el("section.card", el("header", el("h2", title), el("span.dim", aside)), children);
}

/** Text in which `backticks` mark code. For the page's own sentences, and tapeline's messages. */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? el("code", part) : part));
}

export function empty(title, advice) {
  return el("section.empty", el("h2", title), el("p", prose(advice)));
}

export function note(...children) {
  return el("p.note", children);
}

export function problem(code, detail, message) {
  return el(
    "article.finding",
    el("header", el("h3", code), el("span.dim", detail)),
    el("p", prose(message)),
  );
}

export function tile(name, value, detail) {
  return el("div.tile", el("span", name), el("b", value), el("small", detail));
}

export function swatch(color) {
  return el("i.swatch", { style: { background: `var(--${color})` } });
}

/** Entries are a colour, a name and perhaps a value. */
export function legend(entries) {
  const item = ([color, name, value]) => el("li", swatch(color), name, value && el("b", value));
  return el("ul.legend", entries.map(item));
}

/** Parts are a colour and an amount. */
export function bar(parts, whole) {
  const part = ([color, amount]) =>
    amount > 0 &&
    el("i", { style: { width: percent(amount, whole), background: `var(--${color})` } });
  return el("span.bar", parts.map(part));
}

/** Links of which one is current. Options are a name, a state and whether it is the one. */
export function choices(label, options) {
  const option = ([name, values, isCurrent]) => {
    const node = link(values, name);
    if (isCurrent) node.setAttribute("aria-current", "true");
    return node;
  };
  return options.length > 1 && el("nav.choices", { "aria-label": label }, options.map(option));
}

export function searchBox(label, value, oninput) {
  const attributes = { type: "search", placeholder: label, "aria-label": label, value };
  return el("input", { ...attributes, oninput: (event) => oninput(event.target.value) });
}

export function button(text, label, onclick) {
  return el("button", { type: "button", title: label, "aria-label": label, onclick }, text);
}

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const pair = ([name, value]) => value && [el("dt", name), el("dd", value)];
  return el("dl.facts", pairs.map(pair));
}

const tip = el("div.tip", { role: "tooltip", hidden: "" });

export function showTip(point, title, ...rest) {
  document.body.append(fill(tip, el("strong", title), rest));
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const fitsBelow = point.clientY + height + 24 < innerHeight;
  tip.style.left = `${clamp(point.clientX + 14, 4, innerWidth - width - 8)}px`;
  tip.style.top = `${Math.max(4, point.clientY + (fitsBelow ? 18 : -height - 12))}px`;
}

export function hideTip() {
  tip.hidden = true;
}
