// The page: its header, its theme, and which view is shown.

import { themeChanged } from "./canvas.js";
import { diff } from "./diff.js";
import { el, fill } from "./dom.js";
import { flame } from "./flame.js";
import { layers } from "./layers.js";
import { memory } from "./memory.js";
import { overview } from "./overview.js";
import { ranks } from "./ranks.js";
import { source } from "./source.js";
import { href, remember, state, watch } from "./state.js";
import { tables } from "./tables.js";
import { timeline } from "./timeline.js";
import { unpack } from "./unpack.js";
import { button, hideTip } from "./widgets.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function viewsOf(data) {
  return [
    ["overview", "Overview", overview],
    ["timeline", "Timeline", timeline],
    ["layers", "Layers", layers],
    ["source", "Source", source],
    ["flame", "Flame graph", flame],
    ["memory", "Memory", memory],
    ["tables", "Tables", tables],
    data.ranks && ["ranks", "Ranks", ranks],
    data.comparison && ["diff", "Changes", diff],
  ]
    .filter(Boolean)
    .map(([id, title, draw]) => ({
      id,
      title,
      draw,
      tab: el("a", { href: href({ view: id }) }, title),
    }));
}

function applyTheme() {
  const isDark = state().theme ? state().theme === "dark" : prefersDark.matches;
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  themeChanged();
}

function switchTheme() {
  remember({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" });
  applyTheme();
}

function header(data, views) {
  return el(
    "header.top",
    el(
      "h1",
      el("span.logo", el("i"), el("i"), el("i")),
      "tapeline",
      el("span.trace", (!data.is_imported && data.summary.name) || data.name),
      data.whose && el("span.trace", `only ${data.whose}`),
    ),
    el(
      "nav",
      { "aria-label": "Views" },
      views.map((view) => view.tab),
    ),
    button(el("i.theme"), "Switch between light and dark", switchTheme),
  );
}

function onKey(event, views, content) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input")) {
    if (event.key === "Escape") content.focus({ preventScroll: true });
    return;
  }
  const [view, search] = [
    /^\d$/.test(event.key) && views[event.key - 1],
    content.querySelector("input"),
  ];
  if (view) view.tab.click();
  else if (event.key === "/" && search) search.select();
  else if (!content.firstChild.handleKey?.(event)) return;
  event.preventDefault();
}

async function main() {
  const packs = [...document.querySelectorAll('script[type="text/plain"]')];
  const data = Object.assign(...(await Promise.all(packs.map((pack) => unpack(pack.text)))));
  const [views, content] = [viewsOf(data), el("main", { tabindex: -1 })];
  const viewOf = ({ view }) =>
    views.find(({ id }) => id === view) ?? (data.comparison ? views.at(-1) : views[0]);
  fill(document.body, header(data, views), content);
  prefersDark.addEventListener("change", applyTheme);
  addEventListener("keydown", (event) => onKey(event, views, content));

  watch((previous) => {
    const [view, left] = [viewOf(state()), viewOf(previous)];
    // A tab leads back to its view as it was left.
    left.tab.setAttribute("href", href({ ...previous, view: left.id }));
    view.tab.setAttribute("href", href({ view: view.id }));
    for (const { tab } of views) tab.setAttribute("aria-current", tab === view.tab && "page");
    const focused = [...content.querySelectorAll("a")].indexOf(document.activeElement);
    const scrolled = view === left ? content.scrollTop : 0;
    hideTip();
    applyTheme();
    content.className = view.id;
    fill(content, view.draw(data, state()));
    content.scrollTop = scrolled;
    const chosen = content.querySelector("tr.chosen");
    const top = chosen?.getBoundingClientRect().top;
    if (top < 80 || top > innerHeight - 200) content.scrollTop += top - innerHeight / 3;
    // In a notebook, taking the focus unasked would take it from the cell being typed in.
    if (!document.hasFocus()) return;
    const same =
      view === left && (chosen?.querySelector("a") ?? content.querySelectorAll("a")[focused]);
    (same || content).focus({ preventScroll: true });
  });
}

main();
