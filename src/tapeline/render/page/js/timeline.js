// The timeline: its controls, search and selection.

import { surface } from "./canvas.js";
import { keyHelp, showHover, spanDetails, stepAt } from "./details.js";
import { bisect, el, fill } from "./dom.js";
import { steer } from "./gestures.js";
import { moduleName, place, shortName } from "./names.js";
import { paintScene } from "./paint.js";
import { HEADER, LANE, Scene } from "./scene.js";
import { state as currentState, remember } from "./state.js";
import { count, duration, plural } from "./units.js";
import { button, empty, hideTip, legend, note, prose, searchBox } from "./widgets.js";

const COLORS = {
  data: "data",
  forward: "forward",
  backward: "backward",
  optimizer: "optimizer",
  comm: "comm",
  frame: "ranges",
  python: "Python",
  library: "compile, gc",
  other: "other",
};
const NO_FILTER = { name: null, kind: null, file: null, line: null, model: null, module: null };
// The lane and the direction in it that each key selects. Perfetto's are the comma and full stop.
const MOVES = {
  ArrowLeft: [-1, 0],
  ",": [-1, 0],
  ArrowRight: [1, 0],
  ".": [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

// Built when it is first shown, and kept for its open rows.
let scene;

function whatIsLeftOut(data) {
  const { tracks, whole_ns } = data.timeline;
  const step = data.typical_step?.step;
  const whole = data.chosen_steps ? `steps ${data.chosen_steps}` : whole_ns && `step ${step}`;
  const remedy =
    step == null
      ? `\`tapeline export ${data.name} -o part.pftrace --time 1s:2s\` has every span of a stretch.`
      : `\`tapeline report ${data.name} --steps ${step + 1}:${step + 3}\` shows every span of chosen steps.`;
  const sentences = [
    tracks.merged &&
      `Less detail: ${count(tracks.merged)} of ${plural(data.summary.spans, "span")}, each under ` +
        `${duration(tracks.merged_below_ns)}, are merged${whole ? ` outside ${whole}` : ""}. ` +
        `All totals are exact. ${remedy}`,
    data.mark_count > data.marks.length &&
      `${count(data.marks.length)} of ${count(data.mark_count)} marks are shown.`,
    data.counter_count > data.counters.length &&
      `${data.counters.length} of ${count(data.counter_count)} counters are shown.`,
    data.counters.some((counter) => counter.is_thinned) &&
      "Long counters keep their highs and lows.",
  ].filter(Boolean);
  return sentences.length && note(prose(sentences.join(" ")));
}

function filterName({ name, kind, file, line, model, module }) {
  const parts = [
    name && shortName(name),
    kind,
    place(file, line),
    model && moduleName(model, module ?? ""),
  ];
  return parts.filter(Boolean).join(" · ");
}

class Timeline {
  constructor(data, state) {
    this.data = data;
    const { node: canvas, redraw } = surface(
      {
        "aria-label": "Timeline. W and S zoom, A and D pan, and the arrow keys select spans.",
        onpointerleave: hideTip,
        ondblclick: () => this.fit(),
      },
      (context, width, height) => paintScene(context, scene, width, height),
    );
    Object.assign(this, {
      canvas,
      redraw,
      spacer: el("div"),
      found: el("span.dim.found", { role: "status" }),
    });
    this.details = el("section.details", { "aria-live": "polite", "aria-label": "Selected span" });
    this.scroller = el("div.tracks", { onscroll: () => this.scrolled() }, canvas, this.spacer);
    this.hold = steer(canvas, this.scroller, scene, {
      moved: () => this.moved(),
      hover: (event) => showHover(scene, event),
      click: (event) => this.click(event),
    });
    this.node = el(
      "div.timeline",
      this.toolbar(state),
      whatIsLeftOut(data),
      el("div.card", this.scroller, this.details),
    );
    this.node.handleKey = (event) => this.key(event);
    this.search();
    this.start(state);
  }

  toolbar(state) {
    const search = searchBox("Search spans, modules, lines", state.q, (q) => {
      remember({ q });
      this.search();
    });
    search.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.nextMatch(event.shiftKey ? -1 : 1);
    });
    const chip = button(`${filterName(state)} ✕`, `Stop showing only ${filterName(state)}`, () => {
      remember(NO_FILTER);
      chip.remove();
      this.search();
    });
    chip.className = "chip";
    const used = new Set(scene.boxes.looks.map((look) => look.color));
    const step = this.data.typical_step;
    const moves = [
      ["−", "Zoom out", () => scene.zoom(2)],
      ["+", "Zoom in", () => scene.zoom(0.5)],
      step && ["Typical step", null, () => scene.frame(step.start_ns, step.end_ns, 0.02)],
      ["Whole run", null, () => scene.frame(0, scene.end, 0.01)],
    ];
    const mover = ([text, label, move]) =>
      button(text, label, () => {
        move();
        this.moved();
      });
    return el(
      "div.toolbar",
      search,
      filterName(state) && chip,
      this.found,
      legend(Object.entries(COLORS).filter(([color]) => used.has(color))),
      el("span.buttons", moves.filter(Boolean).map(mover)),
    );
  }

  /** At the time in the address, or else in a typical step; and at a match, if spans are sought. */
  start(state) {
    const { boxes, matches } = scene;
    const { timeline, typical_step: step } = this.data;
    const asked = (state.t ?? "").split(":").map(Number);
    const hasTime = asked[0] < asked[1] && asked.every(Number.isFinite);
    const first = boxes.start_ns.reduce((a, b) => Math.min(a, b), scene.end);
    const usual =
      timeline.whole_ns ??
      (step ? [step.start_ns, step.end_ns] : [boxes.count ? first : 0, scene.end]);
    scene.frame(...(hasTime ? asked : usual), hasTime ? 0 : 0.02);
    let box = boxes.withId(Number(state.span ?? Number.NaN));
    if (box == null && matches?.length && !hasTime) {
      const inView = matches.filter(
        (one) => boxes.start_ns[one] >= usual[0] && boxes.start_ns[one] < usual[1],
      );
      box = (inView.length ? inView : matches).reduce((a, b) =>
        boxes.dur_ns[b] > boxes.dur_ns[a] ? b : a,
      );
    }
    // Nothing has a size until it is in the page.
    queueMicrotask(() => {
      scene.width = this.canvas.clientWidth;
      this.resized();
      this.scroller.scrollTop =
        scene.processes.find(({ process }) => `${process}` === state.process)?.y ?? 0;
      this.select(box);
      if (box != null) this.reveal(box, !hasTime);
      this.scrolled();
    });
  }

  moved() {
    hideTip();
    remember({ t: `${Math.round(scene.from)}:${Math.round(scene.to)}` });
    this.redraw();
  }

  scrolled() {
    scene.scroll = this.scroller.scrollTop;
    this.redraw();
  }

  /** The canvas stays in place over a spacer that gives the scroll bar its length. */
  resized() {
    scene.layOut();
    this.spacer.style.height = `${scene.height + HEADER}px`;
    this.redraw();
  }

  search() {
    const filter = currentState();
    const isSought = filter.q?.trim() || filterName(filter);
    scene.matches = isSought ? scene.boxes.matching(filter) : null;
    scene.matchLanes = scene.matches && scene.boxes.lanesOf(scene.matches);
    this.tell();
    this.redraw();
  }

  tell() {
    const { matches } = scene;
    const position = (matches?.indexOf(scene.selected) ?? -1) + 1;
    fill(
      this.found,
      matches && `${position ? `${count(position)} of ` : ""}${plural(matches.length, "span")}`,
      matches?.length && [
        button("‹", "Previous match", () => this.nextMatch(-1)),
        button("›", "Next match", () => this.nextMatch(1)),
      ],
    );
  }

  nextMatch(direction) {
    const { matches, boxes } = scene;
    if (!matches?.length) return;
    const position = matches.indexOf(scene.selected);
    const firstInView = bisect(
      0,
      matches.length,
      (index) => boxes.start_ns[matches[index]] >= scene.from,
    );
    const next = position < 0 ? firstInView - (direction < 0) : position + direction;
    this.goTo(matches.at(next % matches.length));
  }

  select(box) {
    const hadFocus = this.details.contains(document.activeElement);
    const label = this.found.contains(document.activeElement) && document.activeElement.title;
    scene.selected = box;
    scene.links = box == null ? [] : scene.boxes.linksOf(box);
    remember({ span: scene.boxes.id[box] });
    fill(
      this.details,
      box == null ? keyHelp() : spanDetails(this.data, scene, (other) => this.goTo(other)),
    );
    this.tell();
    if (hadFocus) this.canvas.focus();
    if (label) this.found.querySelector(`[title="${label}"]`).focus();
    this.redraw();
  }

  goTo(box) {
    if (box == null) return;
    this.select(box);
    this.reveal(box, true);
  }

  /** Scrolls to a box, and with `inTime` pans and zooms no more than it takes to see it. */
  reveal(box, inTime) {
    const { boxes } = scene;
    scene.uncover(box);
    this.resized();
    const [y, room] = [scene.placeOf(box).y, this.scroller.clientHeight - HEADER];
    if (y < this.scroller.scrollTop || y + LANE > this.scroller.scrollTop + room)
      this.scroller.scrollTop = y - room / 2;
    if (!inTime) return;
    const [start, end] = [boxes.start_ns[box], boxes.end(box)];
    if ((end - start) * scene.scale < 2) scene.frame(start, end, 20);
    else if (end < scene.from || start > scene.to)
      scene.pan(((start + end - scene.from - scene.to) / 2) * scene.scale);
    this.moved();
  }

  fit() {
    if (scene.selected == null) return;
    scene.frame(scene.boxes.start_ns[scene.selected], scene.boxes.end(scene.selected), 0.15);
    this.moved();
  }

  click({ offsetX: x, offsetY: y }) {
    const { row, box } = scene.at(x, y);
    const step = x > scene.gutter && stepAt(row, scene.timeAt(x));
    if (row?.kind === "process" || (row?.canOpen && x < scene.gutter)) {
      row.isOpen = !row.isOpen;
      this.resized();
    } else if (step) {
      scene.frame(step.start_ns, step.end_ns, 0.02);
      this.moved();
    } else {
      this.select(box);
    }
  }

  /** By the arrow keys. Past a thread's top or bottom they go on to the next thread. */
  move(along, down) {
    const { boxes, selected } = scene;
    const threads = scene.rows.filter((row) => row.kind === "thread");
    const nearest = (row, ns) => boxes.near(row?.lanes.find(Boolean), ns, Infinity);
    if (selected == null) return this.goTo(nearest(threads[0], (scene.from + scene.to) / 2));
    const next = threads[threads.findIndex((row) => row.thread === boxes.thread[selected]) + down];
    this.goTo(
      boxes.neighbour(selected, along, down) ??
        (down ? nearest(next, boxes.start_ns[selected]) : null),
    );
  }

  expand() {
    const rows = scene.processes.flatMap((group) => [
      group,
      ...group.rows.filter((row) => row.canOpen),
    ]);
    const areOpen = rows.every((row) => row.isOpen);
    for (const row of rows) row.isOpen = !areOpen || row.kind === "process";
    this.resized();
  }

  /** Whether the key was one of the timeline's. */
  key(event) {
    const follow = (isOutgoing) => () =>
      this.goTo(scene.links.find((one) => one.isOutgoing === isOutgoing)?.other);
    const actions = {
      f: () => this.fit(),
      e: () => this.expand(),
      "[": follow(false),
      "]": follow(true),
      Escape: () => this.select(undefined),
      Enter:
        !event.target.closest("a, button, summary") &&
        (() => this.nextMatch(event.shiftKey ? -1 : 1)),
    };
    const action = MOVES[event.key] ? () => this.move(...MOVES[event.key]) : actions[event.key];
    if (action) action();
    return Boolean(action) || this.hold(event);
  }
}

export function timeline(data, state) {
  scene ??= new Scene(data);
  if (!scene.processes.length) {
    const advice =
      "Record a program that runs torch operators or `tapeline.span()`, with `tapeline run train.py`.";
    return empty("The trace has nothing to put on a timeline", advice);
  }
  return new Timeline(data, state).node;
}
