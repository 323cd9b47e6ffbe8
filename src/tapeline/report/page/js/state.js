// What is shown, as the part of the URL after "#". Every value is a string.

import { el } from "./dom.js";

// A notebook's frame has no address of its own, and keeps the state in memory only.
const HAS_ADDRESS = location.protocol !== "about:";
// Browsers refuse a page that rewrites its address many times a second.
const WRITE_DELAY_MS = 350;

let current = {};
let onChange = () => {};
let pendingWrite = null;

export function state() {
  return current;
}

function parsed(hash) {
  return Object.fromEntries(new URLSearchParams(hash.slice(1)));
}

export function href(values) {
  const known = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(known)}`.replace(/%2F|%3A/g, decodeURIComponent);
}

export function link(values, ...children) {
  return el("a", { href: href(values) }, ...children);
}

function write() {
  clearTimeout(pendingWrite);
  pendingWrite = null;
  if (HAS_ADDRESS) history.replaceState(null, "", href(current));
}

/** For a change that the view has drawn itself, and that Back should not undo. */
export function remember(changes) {
  current = parsed(href({ ...current, ...changes }));
  pendingWrite ??= setTimeout(write, WRITE_DELAY_MS);
}

function show(hash) {
  clearTimeout(pendingWrite);
  pendingWrite = null;
  const previous = current;
  current = parsed(hash);
  onChange(previous);
}

export function go(values) {
  if (pendingWrite) write();
  const hash = href({ ...values, theme: current.theme });
  if (HAS_ADDRESS) history.pushState(null, "", hash);
  show(hash);
}

/** Calls `listener` with the previous state, now and after each navigation. */
export function watch(listener) {
  onChange = listener;
  addEventListener("popstate", () => show(location.hash));
  document.addEventListener("click", (event) => {
    const target = event.target.closest("a[href]");
    const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;
    if (!target || (opensElsewhere && HAS_ADDRESS)) return;
    event.preventDefault();
    go(parsed(target.getAttribute("href")));
  });
  show(location.hash);
}
