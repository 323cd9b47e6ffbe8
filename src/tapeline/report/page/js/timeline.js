// The timeline: its controls and its selection.

import { surface } from "./canvas.js";
import { keyHelp, showHover, spanDetails, stepAt } from "./details.js";
import { el, fill } from "./dom.js";
import { finder } from "./finder.js";
import { steer } from "./gestures.js";
import { whatIsLeftOut } from "./omissions.js";
import { paintScene } from "./paint.js";
import { HEADER, LANE, Scene } from "./scene.js";
import { remember } from "./state.js";
import { button, empty, hideTip, legend } from "./widgets.js";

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
    });
    this.finder = finder(scene, { change: redraw, goTo: (box) => this.goTo(box) });
    this.details = el("section.details", { "aria-live": "polite", "aria-label": "Selected span" });
    this.scroller = el("div.tracks", { onscroll: () => this.scrolled() }, canvas, this.spacer);
    this.hold = steer(canvas, this.scroller, scene, {
      moved: () => this.moved(),
      hover: (event) => showHover(scene, event),
      click: (event) => this.click(event),
    });
    this.node = el(
      "div.timeline",
      this.toolbar(),
      whatIsLeftOut(data),
      el("div.card", this.scroller, this.details),
    );
    this.node.handleKey = (event) => this.key(event);
    this.start(state);
  }

  toolbar() {
    const used = new Set(scene.boxes.looks.map((look) => look.color));
    const step = this.data.typical_step;
    const moves = [
      ["−", "Zoom out", () => scene.zoom(2)],
      ["+", "Zoom in", () => scene.zoom(0.5)],
      step && ["Typical step", null, () => scene.frame(step.start_ns, step.end_ns, 0.02)],
      ["Whole run", null, () => scene.frame(scene.start, scene.end, 0.01)],
    ];
    const mover = ([text, label, move]) =>
      button(text, label, () => {
        move();
        this.moved();
      });
    return el(
      "div.toolbar",
      this.finder.nodes,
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
      (step ? [step.start_ns, step.end_ns] : [boxes.count ? first : scene.start, scene.end]);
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

  select(box) {
    const hadFocus = this.details.contains(document.activeElement);
    scene.selected = box;
    scene.links = box == null ? [] : scene.boxes.linksOf(box);
    remember({ span: scene.boxes.id[box] });
    fill(
      this.details,
      box == null ? keyHelp() : spanDetails(this.data, scene, (other) => this.goTo(other)),
    );
    this.finder.tell();
    if (hadFocus) this.canvas.focus();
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
        (() => this.finder.next(event.shiftKey ? -1 : 1)),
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
