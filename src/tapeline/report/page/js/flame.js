// The flame graph, with callers above callees.

import { el, fill, percent } from "./dom.js";
import { briefName, lineLink, place, processName, shortName, sourceLine } from "./names.js";
import { link, remember } from "./state.js";
import { duration, share } from "./units.js";
import { card, choices, empty, facts, hideTip, legend, searchBox, showTip } from "./widgets.js";

const ROW_HEIGHT = 24;
const THINNEST = 0.0012;
const KIND_COLORS = {
  frame: "frame",
  library: "library",
  python: "python",
  running: "other",
  waiting: "other",
};
const LEGEND = [
  ["frame", "your code"],
  ["library", "a library"],
  ["python", "running Python"],
  ...["data", "forward", "backward", "optimizer"].map((phase) => [phase, phase]),
  ["other", "other"],
];

function tree(data, flame, times) {
  const nodes = flame.nodes.map(([parent, kind, name, file, line, phase], index) => ({
    index,
    kind,
    file,
    line,
    name: kind === "process" ? processName(data, name) : name,
    color:
      KIND_COLORS[kind] ??
      phase ??
      (["all", "process", "thread"].includes(kind) ? "group" : "other"),
    ns: times[index],
    parent,
    children: [],
  }));
  for (const node of nodes) {
    node.parent = nodes[node.parent];
    node.depth = node.parent ? node.parent.depth + 1 : 0;
    if (node.ns) node.parent?.children.push(node);
  }
  // Frames in the order of their source; then the forward pass before the backward one.
  const rank = (node) => LEGEND.findIndex(([color]) => color === node.color);
  for (const { children } of nodes)
    children.sort((a, b) => rank(a) - rank(b) || a.line - b.line || b.ns - a.ns);
  return nodes;
}

function describe(data, node, whole) {
  const isSpan = !(node.kind in KIND_COLORS) && node.color !== "group";
  let caller = node;
  while (caller && caller.kind !== "frame") caller = caller.parent;
  const spans = {
    view: "timeline",
    file: caller?.file,
    line: caller?.line,
    name: isSpan ? node.name : null,
  };
  return [
    el("strong", shortName(node.name)),
    el("span", `${duration(node.ns)} · ${share(node.ns, whole)}`),
    lineLink(data, node.file, node.line),
    (isSpan || node === caller) && link(spans, "Its spans"),
  ];
}

function graph(data, nodes, state) {
  const [area, status] = [el("div.flame"), el("p.links", { role: "status" })];
  const whole = nodes[0].ns;
  let query = (state.q ?? "").toLowerCase();

  function onkeydown(event, node) {
    const row = nodes
      .filter((one) => one.box && one.depth === node.depth)
      .sort((a, b) => a.left - b.left);
    const next = {
      ArrowUp: node.parent,
      ArrowDown: node.children.find((child) => child.box),
      ArrowLeft: row[row.indexOf(node) - 1],
      ArrowRight: row[row.indexOf(node) + 1],
    };
    if (event.key === "Escape") zoom(nodes[0]);
    if (!(event.key in next)) return;
    event.preventDefault();
    next[event.key]?.box.focus();
  }

  function boxOf(node, left, width) {
    const style = {
      left: percent(left, 1),
      width: percent(width, 1),
      top: `${node.depth * ROW_HEIGHT}px`,
      backgroundColor: `var(--${node.color})`,
    };
    const where = place(node.file, node.line);
    const tip = [
      ["time", duration(node.ns)],
      ["share", share(node.ns, whole)],
      ["line", where],
    ];
    node.left = left;
    node.box = el(
      "button",
      {
        style,
        tabindex: -1,
        "aria-label": `${node.name} ${where} ${duration(node.ns)}`,
        onclick: () => zoom(node),
        onfocus: () => fill(status, describe(data, node, whole)),
        onkeydown: (event) => onkeydown(event, node),
        onpointermove: (event) => showTip(event, node.name, facts(tip)),
        onpointerleave: hideTip,
      },
      width > 0.02 &&
        el(
          "span",
          briefName(node.name),
          el("small", width > 0.25 ? where : node.line && `:${node.line}`),
          el("code", sourceLine(data, node.file, node.line)),
        ),
    );
    return node.box;
  }

  function draw(top) {
    for (const node of nodes) node.box = null;
    const boxes = [];
    for (let node = top.parent; node; node = node.parent) boxes.push(boxOf(node, 0, 1));
    let deepest = 0;
    for (const pending = [[top, 0]]; pending.length; ) {
      let [node, left] = pending.pop();
      boxes.push(boxOf(node, left, node.ns / top.ns));
      deepest = Math.max(deepest, node.depth);
      for (const child of node.children) {
        if (child.ns / top.ns >= THINNEST) pending.push([child, left]);
        left += child.ns / top.ns;
      }
    }
    top.box.tabIndex = 0;
    fill(area, boxes).style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
    fill(status, describe(data, top, whole));
    mark();
  }

  function mark() {
    for (const { box, name, file, line } of nodes) {
      box?.classList.toggle("faded", !`${name} ${place(file, line)}`.toLowerCase().includes(query));
    }
  }

  function zoom(node) {
    remember({ node: node.index || null });
    hideTip();
    draw(node);
    node.box.focus({ preventScroll: true });
  }

  const search = searchBox("Search frames", state.q, (value) => {
    query = value.toLowerCase();
    remember({ q: value });
    mark();
  });
  draw(nodes[Number(state.node)]?.ns ? nodes[Number(state.node)] : nodes[0]);
  return { area, status, search };
}

export function flame(data, state) {
  const flames = data.flames.filter((one) => one.total_ns[0] > 0);
  if (!flames.length) {
    return empty(
      "The trace has no time to show by stack",
      "Record a run that is long enough to be sampled, with `tapeline run train.py` and without `--no-sample`.",
    );
  }
  const measures = [...new Set(flames.map((one) => one.measure))];
  const measure = measures.includes(state.measure) ? state.measure : measures[0];
  const kinds = flames.filter((one) => one.measure === measure);
  const chosen = (state.libraries && kinds[1]) || kinds[0];
  const hasSteps = data.summary.steps && chosen.steady_ns[0] > 0;
  const isWhole = state.scope === "run" || !hasSteps;
  const nodes = tree(data, chosen, isWhole ? chosen.total_ns : chosen.steady_ns);
  const { area, status, search } = graph(data, nodes, state);
  const but = (changes) => ({ ...state, node: null, ...changes });
  const hasStacks = nodes.some((node) => node.kind === "frame");
  return card(
    "Flame graph",
    hasStacks
      ? "backward time is under its forward line; click to zoom"
      : "the trace has no stacks; click to zoom",
    el(
      "div.toolbar",
      search,
      choices(
        "Measure",
        measures.map((one) => [`${one} time`, but({ measure: one }), one === measure]),
      ),
      hasSteps &&
        choices("Scope", [
          ["steps past warm-up", but({ scope: null }), !isWhole],
          ["whole run", but({ scope: "run" }), isWhole],
        ]),
      choices(
        "Library frames",
        kinds.map((one) => [
          one.is_folded ? "libraries folded" : "unfolded",
          but({ libraries: one.is_folded ? null : 1 }),
          one === chosen,
        ]),
      ),
    ),
    status,
    area,
    legend(LEGEND.filter(([color]) => nodes.some((node) => node.ns && node.color === color))),
  );
}
